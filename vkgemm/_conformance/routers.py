"""`moe_route`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, FLOATS, expect_close, expect_equal
from vkgemm._conformance.layouts import ALIGNED, LAYOUTS, Layout, upload
from vkgemm._oracle import small as reference
from vkgemm._oracle import tolerances
from vkgemm._plan.rowwise.router import Router


@dataclass(frozen=True)
class _Routing:
    name: str
    experts: int
    router: Router
    has_bias: bool = False
    has_scales: bool = False
    format: str = "F32"
    layout: Layout = ALIGNED
    rare: bool = False

    def run(self, device: vg.Device) -> float:
        rng, options = generator(self.name), self.router._asdict()
        logits = 2 * rng.standard_normal((3, 5, self.experts))
        if not (self.has_bias or self.router.groups > 1):  # the logits then decide, and any tie in them is exact
            logits[0, 0], logits[0, 1] = np.round(logits[0, 0]), logits[0, 1] - 50
        logits = logits.astype(FLOATS[self.format])
        bias = (0.1 * rng.standard_normal(self.experts)).astype(F32) if self.has_bias else None
        if self.has_scales:
            options["expert_scales"] = rng.standard_normal(self.experts).astype(logits.dtype)
        expected, expected_ids = reference.moe_route(logits, bias=bias, **options)
        weights, ids = vg.moe_route(upload(device, logits, self.layout), bias=bias, **options)
        expect_equal(ids.numpy(), expected_ids, "the choice")
        return expect_close(weights.numpy(), expected, F32, tolerances.SMALL_OPERATION)


def cases() -> Iterator[Case]:
    sigmoid = Router(4, "sigmoid")
    every = (
        _Routing("softmax", 128, Router(8)),
        _Routing("softmax-of-all", 60, Router(4, normalize=False, scale=2.5), format="BF16"),
        _Routing("softmax-expert-scales", 128, Router(8), has_scales=True),
        _Routing("sigmoid-expert-scales", 70, sigmoid._replace(scale=2.5), True, True, format="BF16", rare=True),
        _Routing("softmax-bias", 41, Router(3), has_bias=True, rare=True),
        _Routing("softmax-best-groups", 160, Router(6, groups=8, top_groups=3, group_top=1, normalize=False)),
        _Routing("softmax-summed-groups", 32, Router(4, groups=4, top_groups=2), rare=True),
        _Routing("sigmoid", 32, sigmoid._replace(eps=1e-6), layout=LAYOUTS["transposed"]),
        _Routing("sigmoid-unnormalized", 16, sigmoid._replace(normalize=False), format="F16", rare=True),
        _Routing("sigmoid-bias", 64, sigmoid._replace(scale=1.8, eps=1e-20), has_bias=True),
        _Routing("sigmoid-groups", 256, sigmoid._replace(k=8, groups=8, top_groups=4, scale=2.5), has_bias=True),
        _Routing("all-of-the-groups", 12, sigmoid._replace(k=6, groups=4, top_groups=2), has_bias=True, rare=True),
        _Routing("most-experts", 1024, sigmoid._replace(k=10), has_bias=True, rare=True),
        _Routing("one-expert", 1, Router(1), rare=True),
    )
    return (Case("moe_route", each.format, each.name, each.run, rare=each.rare) for each in every)
