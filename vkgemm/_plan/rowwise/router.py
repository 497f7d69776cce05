"""`moe_route` as one dispatch (shaders/rowwise/router.comp)."""

import math
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import ABSENT, SHADER_TYPES
from vkgemm._core.errors import UnsupportedError
from vkgemm._plan.checks import check_floats
from vkgemm._plan.copy import as_rows, contiguous_as, packed_copy
from vkgemm._plan.layout import Layout, contiguous
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, round_up
from vkgemm._plan.rates import rates_of

MOST_EXPERTS = 1024  # the work grows with their square
SCORINGS = ("softmax", "sigmoid")


class Router(NamedTuple):
    """The options of `moe_route`."""

    k: int
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    group_top: int = 2
    normalize: bool = True
    eps: float = 0.0
    scale: float = 1.0

    def check(self, experts: int) -> None:
        if self.scoring not in SCORINGS:
            raise ValueError(f'moe_route: scoring must be "softmax" or "sigmoid", not {self.scoring!r}')
        if experts > MOST_EXPERTS:
            raise UnsupportedError(f"moe_route: there can be at most {MOST_EXPERTS} experts, not {experts:,}")
        if experts % self.groups or (self.top_groups < self.groups and experts // self.groups < self.group_top):
            raise ValueError(
                f"moe_route: {experts} experts do not make {self.groups} equal groups of at least {self.group_top}"
            )
        if self.k > (offered := experts // self.groups * self.top_groups):
            raise ValueError(f"moe_route: k = {self.k} is more than the {offered} experts that it chooses among")
        if self.eps and not self.normalize:
            raise ValueError("moe_route: eps is added to the sum that normalize divides by, so it needs normalize")


def plan_route(
    caps: Caps, logits: Layout, bias: Layout | None, scales: Layout | None, out: None, overlapping: bool, router: Router
) -> Plan:
    check_floats("moe_route", logits=logits, bias=bias, expert_scales=scales)
    for name, each in (("bias", bias), ("expert_scales", scales)):
        if not logits.shape or (each and each.shape != logits.shape[-1:]):
            found = f"{logits.shape} and {each.shape}" if each else logits.shape
            raise ValueError(f"moe_route: logits must be [..., experts] and any {name} [experts], not {found}")
    router.check(logits.shape[-1])
    builder = Builder("moe_route", caps, inputs=3)
    weights, ids = (builder.output(contiguous(type, (*logits.shape[:-1], router.k))) for type in ("F32", "I32"))
    route(builder, Operand(0, logits), weights, ids, router, bias and Operand(1, bias), scales and Operand(2, scales))
    return builder.plan


def route(
    builder: Builder,
    logits: Operand,
    weights: Operand,
    ids: Operand,
    router: Router,
    bias: Operand | None = None,
    scales: Operand | None = None,
) -> None:
    """The weights and the ids are contiguous."""
    tokens, experts, caps = math.prod(logits.layout.shape[:-1]), logits.layout.shape[-1], builder.caps
    if not tokens:
        return
    rows = as_rows(logits.layout, (tokens, experts))
    logits = logits.viewed(rows) if rows else packed_copy(builder, logits)
    sums_scores = router.top_groups < router.groups and router.group_top > 1
    constants = {
        "EXPERTS": experts,
        "CHOSEN": router.k,
        "LOGIT_TYPE": SHADER_TYPES[logits.layout.type],
        "BIAS_TYPE": SHADER_TYPES[bias.layout.type] if bias else ABSENT,
        "SCALES_TYPE": SHADER_TYPES[scales.layout.type] if scales else ABSENT,
        "SIGMOID": router.scoring == "sigmoid",
        "NORMALIZES": router.normalize,
        "GROUPS": router.groups,
        "CHOSEN_GROUPS": router.top_groups,
        "GROUP_TOP": router.group_top,
        "CANCELS": router.scoring == "softmax" and router.normalize and not (bias or router.eps or sums_scores),
    }
    arguments = {
        "logits": logits.read(),
        "bias": contiguous_as(builder, bias, bias.layout.type).read() if bias else 0,
        "scales": contiguous_as(builder, scales, scales.layout.type).read() if scales else 0,
        "weights": weights.write(),
        "ids": ids.write(),
        "tokens": tokens,
        "logitStride": experts if not rows else rows.strides[0] * (tokens > 1),
        "eps": router.eps,
        "scale": router.scale,
    }
    rates, threads = rates_of(caps), min(round_up(experts, 64), 128 if caps.kind == "cpu" else 512, caps.max_threads)
    estimate = LAUNCH_US + 3 * tokens * experts**2 / (rates.instructions * rates.units)
    builder.dispatch("router", threads, tokens, constants, arguments, estimate)
