"""The loop of transformers' own experts, for the modules that we put in their place."""

from collections.abc import Callable

import torch
from torch import Tensor


def sum_by_expert(run: Callable[[int, Tensor], Tensor], x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """`run` is one expert on its tokens. x is `[tokens, width]`, and ids and shares are `[tokens, chosen]`."""
    y = torch.zeros_like(x)
    for expert in sorted(set(ids.flatten().tolist())):
        tokens, places = torch.where(ids == expert)
        y = y.index_add(0, tokens, (run(expert, x[tokens]) * shares[tokens, places, None]).to(y.dtype))
    return y
