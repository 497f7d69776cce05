"""Lets safetensors' `load_file` take our device, which its own code does not know. peft loads its adapters so."""

from typing import Any

import safetensors.torch

from vkgemm.torch._compat import NAME


class _Uploading:
    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> "_Uploading":
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> Any:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


def serve_safetensors() -> None:
    members = vars(safetensors.torch)
    open_file = members["safe_open"]

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != NAME:
            return open_file(filename, framework, device, **options)
        return _Uploading(open_file(filename, framework, "cpu", **options), device)

    members["safe_open"] = safe_open
