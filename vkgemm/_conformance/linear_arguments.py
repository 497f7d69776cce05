"""`linear` on arguments as callers have them: host views, slices of weights, overlapping arrays and mistakes."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._conformance.case import Case, Route, generator
from vkgemm._conformance.expect import F32, expect, expect_close, expect_equal, expect_error
from vkgemm._conformance.layouts import Output, Shape, upload
from vkgemm._conformance.products import ROUTES, K, M, N, Weights, normal, tolerance, typical_weights
from vkgemm._conformance.routes import following
from vkgemm._core.errors import UnsupportedError
from vkgemm._oracle import reference
from vkgemm._plan.paths import PATHS, path_rejection


class _Trial:
    """Seeded operands in one format, and `linear` on one route."""

    def __init__(self, device: vg.Device, route: Route, format: str, name: str) -> None:
        self.device, self._route, self._format = device, route, format
        self._rng = generator(f"{format}/{name}")

    def x(self, shape: Shape = (M, K)) -> NDArray[Any]:
        return normal(self._rng, shape)

    def w(self, shape: Shape = (N, K), size: float = 0.02) -> Weights:
        return typical_weights(self._format, self._rng, shape, size)

    def upload(self, values: Weights) -> vg.Array:
        return upload(self.device, values)

    def linear(self, x: Any, w: Any, **options: Any) -> Any:
        with following(self._route):
            return vg.linear(x, w, path=self._route.path, **options)

    def compare(self, actual: Any, expected: NDArray[Any]) -> float:
        return expect_close(np.asarray(actual), expected, F32, tolerance(self._format))

    def compare_or_refuse(self, out: Output, expected: NDArray[Any], call: Callable[[], object]) -> float:
        """An overlap may be refused, but then nothing may have been written."""
        before = out.read()
        try:
            call()
        except ValueError as error:
            expect("overlap" in str(error), f"the message {str(error)!r} does not mention the overlap")
            return expect_equal(out.read(), before, "the output of a refused call")
        return self.compare(out.read(), expected)


def _host_views(trial: _Trial) -> float:
    w = trial.w()
    on_device = trial.upload(w)
    cache_prefix = trial.x((2, 64, K))[:, :37]
    views = (cache_prefix, trial.x((K, M)).T, trial.x()[::-1, ::-1], np.broadcast_to(trial.x((K,)), (M, K)))
    errors = []
    for x in (*views, trial.x().astype(np.float64)):
        y = trial.linear(x, on_device)
        expect(isinstance(y, np.ndarray), f"NumPy activations gave a {type(y).__name__}")
        errors.append(trial.compare(y, reference.linear(x, w)))
    return max(errors)


def _host_weights(trial: _Trial) -> float:
    x, w = trial.x(), trial.w((2 * N, K))[::2]
    return trial.compare(trial.linear(trial.upload(x), w), reference.linear(x, w))


def _read_only_memmap(trial: _Trial) -> float:
    x, w = trial.x(), trial.w()
    with tempfile.TemporaryFile() as file:
        file.write(x.tobytes())
        file.flush()
        mapped = np.memmap(file, x.dtype, "r", shape=x.shape)
        return trial.compare(trial.linear(mapped, trial.upload(w)), reference.linear(x, w))


def _cache_prefix(trial: _Trial) -> float:
    cache, w = trial.x((2, 64, K)), trial.w()
    cache[:, 37:] = np.nan
    return trial.compare(trial.linear(trial.upload(cache)[:, :37], trial.upload(w)), reference.linear(cache[:, :37], w))


def _vector(trial: _Trial) -> float:
    x, w = trial.x((K,)), trial.w((128, K))
    return trial.compare(trial.linear(trial.upload(x), trial.upload(w)), reference.linear(x, w))


def _weight_rows(k: int, trial: _Trial) -> float:
    x, w = trial.x((M, k)), trial.w((N + 16, k))
    x_on_device, w_on_device = trial.upload(x), trial.upload(w)
    return max(
        trial.compare(trial.linear(x_on_device, w_on_device[rows]), reference.linear(x, w[rows]))
        for rows in (slice(first, first + N) for first in (1, 8, 16))
    )


def _rewritten_weights(trial: _Trial) -> float:
    """Nothing remembered about an array, such as the sizes of its rows, may outlive its contents."""
    x, w = trial.x(), trial.w(size=1e10)
    x_on_device, w_on_device = trial.upload(x), trial.upload(trial.w())
    trial.linear(x_on_device, w_on_device)
    w_on_device.copy_from(w)
    return trial.compare(trial.linear(x_on_device, w_on_device), reference.linear(x, w))


def _out_is_x(trial: _Trial) -> float:
    x, w = trial.x(), trial.w((K, K))
    out = Output(trial.device, x.shape, F32, contents=x)
    call = functools.partial(trial.linear, out.view, trial.upload(w), out=out.view)
    return trial.compare_or_refuse(out, reference.linear(x, w), call)


def _out_overlaps_residual(trial: _Trial) -> float:
    x, w, rows = trial.x(), trial.w(), trial.x((M + 1, N))
    both = Output(trial.device, rows.shape, F32, contents=rows)
    call = functools.partial(trial.linear, trial.upload(x), trial.upload(w), residual=both.view[:M], out=both.view[1:])
    return trial.compare_or_refuse(both, np.vstack([rows[0], reference.linear(x, w, residual=rows[:M])]), call)


def _weights_as_k_by_n(trial: _Trial) -> float:
    x, w = trial.upload(trial.x()), trial.upload(trial.w((K, 64)))
    return expect_error(ValueError, r"(?i)transpos|\.T\b", lambda: trial.linear(x, w))


def _forced_paths(device: vg.Device) -> float:
    """A forced path is taken or refused. Without this, every other case could be checking one fallback."""
    trial = _Trial(device, Route(), "Q4_0", "forced-paths")
    x, w = trial.upload(trial.x()), trial.upload(trial.w())
    for path in PATHS:
        if path_rejection(path, device.caps):
            expect_error(UnsupportedError, path, functools.partial(vg.linear, x, w, path=path))
        else:
            taken = vg.explain(vg.linear, x, w, path=path).path
            expect(taken == path, f"path={path!r} was planned as {taken!r}")
    return 0.0


_CHECKS: tuple[tuple[str, tuple[str, ...], Callable[[_Trial], float]], ...] = (
    ("host-views", ("Q4_0",), _host_views),
    ("host-weights", ("Q4_0", "F16"), _host_weights),
    ("read-only-memmap", ("Q4_0",), _read_only_memmap),
    ("cache-prefix", ("Q4_0",), _cache_prefix),
    ("x-vector", ("Q4_0",), _vector),
    ("w-rows-k32", ("Q4_0",), functools.partial(_weight_rows, 32)),
    ("w-rows", ("Q6_K", "BF16"), functools.partial(_weight_rows, K)),
    ("w-rewritten", ("BF16",), _rewritten_weights),
    ("out-is-x", ("Q4_0",), _out_is_x),
    ("out-overlaps-residual", ("Q4_0",), _out_overlaps_residual),
    ("w-passed-as-k-by-n", ("Q4_0", "F16"), _weights_as_k_by_n),
)


def _run(check: Callable[[_Trial], float], route: Route, format: str, name: str, device: vg.Device) -> float:
    return check(_Trial(device, route, format, name))


def cases() -> Iterator[Case]:
    yield Case("linear", "Q4_0", "forced-paths", _forced_paths)
    for name, formats, check in _CHECKS:
        for format in formats:
            for route in ROUTES:
                yield Case("linear", format, name, functools.partial(_run, check, route, format, name), route)
