"""Where a recorded step keeps each layer's state, and in which format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, TypedDict

import torch
from transformers import PreTrainedModel

import vkgemm as vg
from vkgemm._backend import HeadSteps, Shape

DEFAULT_FORMAT = "f16"
LARGE_BIAS = 16  # of queries or keys. Qwen2's reach hundreds, and then float16 loses the logits


class AttentionOptions(TypedDict, total=False):
    """Those of `vg.attention`."""

    scale: float | None
    window: tuple[int, int]
    softcap: float
    sinks: vg.Array
    mask: vg.Array
    path: Literal["plain"]
    qk_precision: Literal["float16"]


class Bounds(TypedDict, total=False):
    """Which of a step's tokens are whose, for the recurrent kernels. With neither, each row is one sequence's."""

    lengths: vg.Array
    offsets: vg.Array


class Update(NamedTuple):
    """A call of a kernel of `recorded_states.py`, without its states and bounds."""

    kernel: Callable[..., vg.Array]
    arguments: tuple[object, ...]


class Store(ABC):
    capacity: int  # the most tokens of one sequence
    is_rehearsal = False  # the step in hand will run again, so it must leave the recurrent states alone
    updates: dict[int, list[Update]] | None = None  # of each recurrent layer, during a step that may be undone

    @property
    def has_token_rows(self) -> bool:
        """Whether the step in hand is `[1, tokens]`, and each of its tokens has a row of the recurrent states."""
        return False

    @abstractmethod
    def attend(
        self,
        layer: int,
        format: str,
        q: vg.Array,
        k: vg.Array,
        v: vg.Array | None,
        out: vg.Array,
        options: AttentionOptions,
        steps: HeadSteps,
    ) -> None:
        """Adds k and v to a layer, and writes q's causal attention to `out`. All are `[b, heads, tokens, d]`.

        Without v, each value is the start of its key.
        """

    @abstractmethod
    def attend_again(self, layer: int, q: vg.Array, out: vg.Array, options: AttentionOptions) -> None:
        """The same on the keys and values that an earlier layer of this step added."""

    @abstractmethod
    def state(self, layer: int, name: str, shape: Shape) -> vg.Array:
        """One of a recurrent layer's float32 states, which starts as zeros. `shape` is that of one sequence's."""

    @abstractmethod
    def bounds_for(self, layer: int, tokens: int) -> Bounds: ...


def formats_of(model: PreTrainedModel, layers: int, asked: str) -> list[str]:
    """The format of each layer's keys and values."""
    formats = [asked] * layers
    for module in model.modules():
        if hasattr(module, "is_causal") and (index := getattr(module, "layer_idx", None)) in range(layers):
            biases = [each.detach() for name, each in module.named_parameters() if name.endswith("bias")]
            if index is not None and any(each.abs().max().item() > LARGE_BIAS for each in biases):
                formats[index] = "f32"
    return formats


def layer_devices(model: PreTrainedModel, layers: int) -> list[torch.device]:
    """Where each layer's weights are, and so its state."""
    devices = [model.device] * layers
    for module in model.modules():
        if (index := getattr(module, "layer_idx", None)) in range(layers) and index is not None:
            devices[index] = next((each.device for each in module.parameters()), devices[index])
    return devices
