"""Lets safetensors' `load_file` take our device, which its own code does not know. peft loads its adapters so."""

import os

import safetensors.torch
import torch

from vkgemm.torch._compat.backend import NAME
from vkgemm.torch._compat.operators import patch


class _UploadingFile:
    def __init__(self, file: safetensors.safe_open, device: str) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> "_UploadingFile":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        host: torch.Tensor = self._file.get_tensor(name)
        return host.to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


def serve_safetensors() -> None:
    open_file = vars(safetensors.torch)["safe_open"]

    def safe_open(filename: str | os.PathLike[str], framework: str, device: object = "cpu", **more: object) -> object:
        if str(device).partition(":")[0] != NAME:
            return open_file(filename, framework, device, **more)
        return _UploadingFile(open_file(filename, framework, "cpu", **more), str(device))

    patch(safetensors.torch, "safe_open", safe_open)
