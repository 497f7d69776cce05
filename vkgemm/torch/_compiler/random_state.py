"""A checkpointed draw is made again in the backward pass. PyTorch's steps for that know only its own devices."""

from typing import cast

import torch
from torch.fx import Graph

from vkgemm.torch._compat import NAME, RUN_AND_SAVE_RNG_STATE, RUN_WITH_RNG_STATE, Kernel, leaves
from vkgemm.torch._device.random import get_rng_state, set_rng_state
from vkgemm.torch._device.tensors import is_ours


def keep_random_state(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is RUN_AND_SAVE_RNG_STATE or node.target is RUN_WITH_RNG_STATE:
            node.target = _draw_and_save if node.target is RUN_AND_SAVE_RNG_STATE else _draw_again


def _is_drawn_here(args: tuple[object, ...], device: object = None, **_: object) -> bool:
    return cast(torch.device, device).type == NAME if device else any(map(is_ours, leaves(args)))


def _draw_and_save(op: Kernel, *args: object, **kwargs: object) -> object:
    if not _is_drawn_here(args, **kwargs):
        return RUN_AND_SAVE_RNG_STATE(op, *args, **kwargs)
    return torch.cat([get_rng_state(), torch.get_rng_state()]), op(*args, **kwargs)  # it may run on the CPU


def _draw_again(state: torch.Tensor, op: Kernel, *args: object, **kwargs: object) -> object:
    if not _is_drawn_here(args, **kwargs):
        return RUN_WITH_RNG_STATE(state, op, *args, **kwargs)
    ours = get_rng_state()
    try:
        with torch.random.fork_rng([], device_type=NAME):  # which keeps the CPU's
            set_rng_state(state[: len(ours)])
            torch.set_rng_state(state[len(ours) :].clone())
            return op(*args, **kwargs)
    finally:
        set_rng_state(ours)
