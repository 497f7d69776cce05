"""`adamw_step`: the update, for every mix of widths, and the stochastic rounding to bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import BF16, F32, FLOATS, expect, expect_close, expect_equal
from vkgemm._conformance.layouts import ALIGNED, CONTIGUOUS, LAYOUTS, Layout, Output, Shape, upload
from vkgemm._oracle import small as reference
from vkgemm._oracle import tolerances

# A step as large as the parameters, so that an error in it is not hidden by them.
_OPTIONS: dict[str, Any] = {"step": 3, "lr": 0.5, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
_DRAWS = 1 << 16
_BF16_STEP = 2.0**-7  # between 1 and 2


def cases() -> Iterator[Case]:
    def update(format: str, grads: str, name: str, *shapes: Shape, rare: bool = False, **more: Any) -> Case:
        run = functools.partial(_updates, FLOATS[format], FLOATS[grads], shapes, **more)
        return Case("adamw_step", format, f"{name}-{grads.lower()}-grads", run, rare=rare)

    for format, grads in product(("F32", "BF16"), repeat=2):
        yield update(format, grads, "lengths", (0,), (1,), (7,), (8,), (9,), (4099,), layout=CONTIGUOUS)
        yield update(format, grads, "millions", (3_000_001,), rare=True, layout=CONTIGUOUS)
        for name, layout in LAYOUTS.items():
            rare = (format, grads) != ("BF16", "F32") or name in ("contiguous", "stepped")
            yield update(format, grads, name, (3, 5, 41), rare=rare, layout=layout)
    yield update("F32", "BF16", "unlike-views", (5, 64), grads_layout=LAYOUTS["transposed"])
    yield update("BF16", "BF16", "bf16-moments", (7,), (4099,), layout=CONTIGUOUS, moments=(BF16, BF16))
    yield update("F32", "F32", "mixed-moments", (3, 5, 41), moments=(BF16, F32))
    for step in (1, 2, 1000, 2**31 - 1):
        options = {"step": step, "lr": 0.5}
        yield update("F32", "F32", f"step-{step}", (999,), layout=CONTIGUOUS, options=options)
        yield update(
            "F32", "F32", f"device-step-{step}", (999,), layout=CONTIGUOUS, options=options, on_device=("step",)
        )
    no_memory = {"step": 1, "lr": 0.5, "betas": (0.0, 0.0)}
    yield update("F32", "F32", "zero-betas", (999,), layout=CONTIGUOUS, options=no_memory, on_device=("step",))
    yield update("F32", "F32", "device-lr", (999,), layout=CONTIGUOUS, on_device=("step", "lr"))
    yield Case("adamw_step", "BF16", "unbiased", _unbiased)
    yield Case("adamw_step", "BF16", "seeded", _seeded)


def _updates(
    dtype: np.dtype[Any],
    grads_dtype: np.dtype[Any],
    shapes: tuple[Shape, ...],
    device: vg.Device,
    layout: Layout = ALIGNED,
    grads_layout: Layout | None = None,
    options: dict[str, Any] = _OPTIONS,
    on_device: tuple[str, ...] = (),
    moments: tuple[np.dtype[Any], np.dtype[Any]] = (F32, F32),
) -> float:
    errors = []
    counted: dict[str, Any] = {name: vg.asarray([options[name]], device=device) for name in on_device}
    for shape in shapes:
        params, grads, m, v = generator(f"{shape}").standard_normal((4, *shape)).astype(F32)
        params, grads = params.astype(dtype), grads.astype(grads_dtype)
        m, v = m.astype(moments[0]), (v * v).astype(moments[1])
        state = [Output(device, shape, values.dtype, layout, values) for values in (params, m, v)]
        gradients = upload(device, grads, grads_layout or layout)
        vg.adamw_step(state[0].view, gradients, state[1].view, state[2].view, **options | counted)
        expect_equal(gradients.numpy(), grads, "the gradient")
        for output, expected in zip(state, reference.adamw_step(params, grads, m, v, **options), strict=True):
            if output.view.dtype == BF16:
                _expect_neighbours(output.read(), expected)
            else:
                errors.append(expect_close(output.read(), expected, F32, tolerances.SMALL_OPERATION))
    return max(errors, default=0.0)


def _expect_neighbours(actual: NDArray[Any], expected: NDArray[Any]) -> None:
    """Each is one of the two bfloat16 values around the exact one, give or take float32's error in terms near 1."""
    spacing = np.ldexp(_BF16_STEP, np.frexp(expected)[1] - 1)
    wrong = ~(np.abs(actual.astype(np.float64) - expected) < spacing + tolerances.SMALL_OPERATION)
    expect(not wrong.any(), f"{wrong.sum()} of {wrong.size} parameters are not next to the exact value")


def _moved(device: vg.Device, start: float, fraction: float, step: Any = 1, seed: int = 0) -> NDArray[np.bool_]:
    """Which of many equal parameters move, when each should shrink by `fraction` of bfloat16's spacing."""
    params = vg.asarray(np.full(_DRAWS, start, BF16), device=device)
    grads, m, v = (vg.zeros(_DRAWS, device=device) for _ in range(3))
    vg.adamw_step(params, grads, m, v, step=step, lr=1.0, weight_decay=fraction * _BF16_STEP / abs(start), seed=seed)
    steps = (abs(start) - params.numpy().astype(np.float64) * np.sign(start)) / _BF16_STEP
    expect(np.isin(steps, (0, 1)).all(), "a parameter was rounded to neither of its neighbours")
    return np.asarray(steps == 1)


def _expect_rate(events: NDArray[np.bool_], rate: float, what: str) -> None:
    limit = 5 * np.sqrt(rate * (1 - rate) / events.size)  # five standard deviations
    expect(abs(events.mean() - rate) <= limit, f"{what} in {events.mean():.4f} of the draws, not {rate:.4f}")


def _unbiased(device: vg.Device) -> float:
    for start, fraction in product((1.5, -1.5), (0.0, 0.01, 0.25, 0.5, 0.9)):
        moved = _moved(device, start, fraction)
        _expect_rate(moved, fraction, f"{start} moved")
        for lane in range(8):
            _expect_rate(moved[lane::8], fraction, f"element {lane} of each 8 moved")
    return 0.0


def _seeded(device: vg.Device) -> float:
    draw = functools.partial(_moved, device, 1.5, 0.5)
    first = draw(step=5, seed=7)
    expect_equal(draw(step=5, seed=7), first, "a repeated step")
    expect_equal(draw(step=vg.asarray([5], device=device), seed=7), first, "a step given on the device")
    for step, seed in ((6, 7), (5, 8), (7, 5), (6, 6)):
        _expect_rate(draw(step=step, seed=seed) == first, 0.5, f"step {step} of seed {seed} agreed with 5 of 7")
    for distance in (1, 2, 4, 8, 256):
        _expect_rate(first[distance:] == first[:-distance], 0.5, f"elements {distance} apart agreed")
    return 0.0
