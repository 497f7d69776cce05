"""What transformers knows of how llama.cpp's converter renames and rearranges a model's tensors."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig
from transformers.core_model_loading import WeightTransform
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping, is_gguf_arch_supported
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, GGUFTensor, TensorProcessor

# Takes a tensor's name in the file, and its values. Gives the values that the converter was given.
Unconvert = Callable[[str, NDArray[np.generic]], NDArray[np.generic]]


def renames_tensors(architecture: str) -> bool:
    """Whether transformers takes this architecture's tensors as a GGUF file has them, by `conversions`."""
    return is_gguf_arch_supported(architecture)


def conversions(architecture: str, config: PreTrainedConfig) -> list[WeightTransform]:
    return get_gguf_conversion_mapping(architecture, config)


def unconverter(architecture: str, config: PreTrainedConfig) -> Unconvert:
    """What undoes the converter's changes to a tensor, for an architecture that transformers does not rename."""
    kind: Callable[..., TensorProcessor] = TENSOR_PROCESSORS.get(architecture, TensorProcessor)
    process: Callable[..., GGUFTensor] = kind(config=config.to_dict()).process
    return lambda name, values: process(weights=values, name=name).weights


def interleaves_gate_and_up(experts: torch.nn.Module) -> bool:
    """Whether the rows of a layer's `gate_up_proj` alternate. Otherwise all of the gate's come first."""
    return not experts.is_concatenated
