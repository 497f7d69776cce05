"""The workload for `moe_linear`: m float32 tokens, each sent to `top` of e experts at random, with no weighted sum."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._bench.linear import random_activations, tolerance, weight_bytes
from vkgemm._bench.workload import Shape, Subject, Sweep, Trial, Workload, sampled_indices
from vkgemm._oracle import reference
from vkgemm._weights.samples import random_weights

_GPU_DEFAULTS = Sweep(("Q4_K", "MXFP4"), ((128, 8, 768, 2048),), (1, 32, 512, 2048))
_CPU_DEFAULTS = Sweep(("Q4_K",), ((8, 2, 64, 256),), (1, 16))
_ROUTINGS = 32  # so that a few tokens do not find their experts in the cache
_CHECKED_TOKENS = 4
_CHECKED_COLUMNS = 64


class Sizes(NamedTuple):
    """What the numbers of a shape mean."""

    experts: int
    top: int
    n: int
    k: int

    @property
    def w_shape(self) -> Shape:
        return self.experts, self.n, self.k

    def flops(self, m: int) -> int:
        return 2 * m * self.top * self.n * self.k

    def read_weight_bytes(self, format: str, m: int) -> int:
        """Of the experts that m tokens choose, on average."""
        chosen = self.experts * (1 - (1 - self.top / self.experts) ** m)
        return round(chosen * weight_bytes(format, self.n, self.k))

    def x_and_out_bytes(self, m: int) -> int:
        return 4 * m * (self.k + self.top * self.n)


def random_routings(sizes: Sizes, m: int) -> NDArray[np.int32]:
    """`[routings, m, top]`. A token's experts all differ, as a router's do."""
    scores = np.random.default_rng(m).random((_ROUTINGS, m, sizes.experts), np.float32)
    return np.argpartition(scores, sizes.top - 1)[..., : sizes.top].astype(np.int32, order="C")


class Answer:
    """A sample of the right result. It is worked out ahead, because a GPU that waits for it would drop its clock."""

    def __init__(self, x: NDArray[Any], weights: Any, ids: NDArray[Any]) -> None:
        self.tokens = sampled_indices(len(ids), _CHECKED_TOKENS)
        self._columns = sampled_indices(weights.shape[1], _CHECKED_COLUMNS)
        self._expected = np.array(
            [[reference.linear(x[t], weights[e][self._columns]) for e in ids[t].tolist()] for t in self.tokens]
        )

    def error(self, read_token: Callable[[int], NDArray[Any]]) -> float:
        """`read_token` gives `[top, n]`."""
        found = np.stack([read_token(token)[:, self._columns] for token in self.tokens])
        return reference.row_error(found, self._expected)


def _footprint(format: str, shape: Shape, largest_m: int) -> tuple[int, int]:
    sizes = Sizes(*shape)
    if sizes.top > sizes.experts:
        raise vg.UnsupportedError(f"a token cannot choose {sizes.top} of {sizes.experts} experts")
    return sizes.experts * weight_bytes(format, sizes.n, sizes.k), sizes.x_and_out_bytes(largest_m)


class _Tokens:
    """One input and one output, whose leading rows serve every m and every format."""

    def __init__(self, device: vg.Device, shape: Shape, largest_m: int) -> None:
        self._device, self._sizes = device, Sizes(*shape)
        self._host_x = random_activations(largest_m, self._sizes.k)
        self._x = vg.asarray(self._host_x, device=device)
        self._out = vg.empty((largest_m, self._sizes.top, self._sizes.n), np.float32, device=device)

    def __call__(self, format: str) -> Subject:
        weights = random_weights(format, self._sizes.w_shape)
        return Subject(lambda: vg.asarray(weights, device=self._device), partial(self._trial, format, weights))

    def _trial(self, format: str, host_weights: Any, m: int) -> Trial:
        sizes, x, out = self._sizes, self._x[:m], self._out[:m]
        routings = random_routings(sizes, m)
        answer = Answer(self._host_x, host_weights, routings[0])

        def poison() -> None:
            for token in answer.tokens:
                out[token].copy_from(np.full((sizes.top, sizes.n), np.nan, np.float32))

        return Trial(
            function=vg.moe_linear,
            arguments=lambda weights: (x, weights),
            keywords={"out": out},
            flops=sizes.flops(m),
            bytes_moved=sizes.read_weight_bytes(format, m) + sizes.x_and_out_bytes(m),
            tolerance=tolerance(format),
            poison=poison,
            error=partial(answer.error, lambda token: out[token].numpy()),
            variations=[(vg.asarray(ids, device=self._device),) for ids in routings],
            read_weight_bytes=sizes.read_weight_bytes(format, m),
        )


MOE_LINEAR = Workload("moe_linear", ("e", "top", "n", "k"), _GPU_DEFAULTS, _CPU_DEFAULTS, _footprint, _Tokens)
