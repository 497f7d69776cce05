"""Group norm and batch norm, on images `[batch, channels, ...]`, and their gradients."""

from collections.abc import Sequence

import vkgemm as vg
from vkgemm import Array
from vkgemm._backend import Deferred, batch_norm, blank_like, defer, strided_view, strides_of
from vkgemm.torch._device.errors import require
from vkgemm.torch._dispatch.runners import ArrayFunction
from vkgemm.torch._ops.functions import require_floats
from vkgemm.torch._ops.norms import require_epsilon

_Results = tuple[Array | None, ...]


def _lines(x: Array, *by_channel: Array | None) -> Array:
    """x as `[batch, channels, pixels]`."""
    given = [each for each in by_channel if each is not None]
    require_floats(x, *given)
    require(x.size and x.ndim > 1 and all(each.shape == x.shape[1:2] for each in given), "its channels do not match")
    return x.reshape(*x.shape[:2], -1)


def _into_order_of(x: Array, values: Deferred) -> Array:
    """Runs a deferred chain, whose result lies in memory as x does."""
    is_last = strides_of(x)[1] < strides_of(x)[2]
    y = blank_like(x.mT).mT if is_last else blank_like(x)
    values.astype(x.dtype).call(y).run()
    return y


def group_norm(
    x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float, activation: str | None = None
) -> Array:
    require_epsilon(eps)
    require(groups > 0 and x.ndim > 1 and x.shape[1] % groups == 0, "its groups do not divide its channels")
    y: Array = vg.group_norm(_lines(x, weight, bias), groups, weight, bias, eps, activation=activation)
    return y.reshape(x.shape)


def _group_norm_with_statistics(
    x: Array, weight: Array | None, bias: Array | None, batch: int, channels: int, pixels: int, groups: int, eps: float
) -> _Results:
    require_epsilon(eps)
    lines = _lines(x, weight, bias)
    require(
        lines.shape == (batch, channels, pixels) and groups > 0 and channels % groups == 0, "its sizes do not match"
    )
    results: _Results = vg.group_norm(lines, groups, weight, bias, eps, return_statistics=True)
    return results


def _sums(dy: Array, x: Array, mean: Array, rstd: Array) -> tuple[Array, Array]:
    """Over each line, of dy and of dy times the normed x. The statistics broadcast to `[batch, channels]`."""
    plain = vg.sum(dy, 2, dtype=vg.float32)
    return plain, ((defer(vg.vecdot(dy, x, dtype=vg.float32)) - defer(plain) * mean) * rstd).evaluate()


def _gradient_of_x(dy: Array, x: Array, mean: Array, rstd: Array, weight: Array | float, *shares: Deferred) -> Array:
    """`shares` are the means of both `_sums`, with the weights, over all that a line shares its statistics with."""
    gain, offset, slope = (
        each.evaluate()[..., None]
        for each in (defer(rstd).astype(vg.float32) * weight, shares[0] * rstd, shares[1] * rstd * rstd)
    )
    return _into_order_of(x, defer(dy) * gain - offset - (defer(x).astype(vg.float32) - mean[..., None]) * slope)


def _group_norm_backward(
    dy: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wants: Sequence[bool],
) -> _Results:
    dy, x, size, dx = _lines(dy), _lines(x, weight), channels // groups, None

    def by_channel(by_group: Array) -> Array:
        each = by_group.reshape(batch, groups)
        spread = strided_view(each, 0, each.format, (batch, groups, size), (*strides_of(each), 0))
        return spread.astype(vg.float32).reshape(batch, channels)

    mean, rstd, scale = by_channel(mean), by_channel(rstd), 1.0 if weight is None else weight
    plain, normed = _sums(dy, x, mean, rstd)
    if wants[0]:
        grouped = (each.reshape(batch, groups, size) for each in (plain, normed))
        totals = (each.sum(2) if weight is None else vg.vecdot(each, weight.reshape(groups, size)) for each in grouped)
        dx = _gradient_of_x(dy, x, mean, rstd, scale, *(defer(by_channel(each)) / (size * pixels) for each in totals))
    return dx, normed.sum(0) if wants[1] else None, plain.sum(0) if wants[2] else None


def _rstd_of(variance: Array, eps: float) -> Array:
    rstd: Array = vg.rsqrt(defer(variance).astype(vg.float32) + eps).evaluate()
    return rstd


def given_norm(x: Array, weight: Array | None, bias: Array | None, mean: Array, variance: Array, eps: float) -> Array:
    """A batch norm in inference."""
    require_epsilon(eps)
    y: Array = batch_norm(_lines(x, weight, bias, mean, variance), weight, bias, eps, mean, variance).run()
    return y.reshape(x.shape)


def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_variance: Array | None,
    training: bool,
    momentum: float,
    eps: float,
) -> _Results:
    require_epsilon(eps)
    x = _lines(x, weight, bias, running_mean, running_variance)
    if training:
        y, mean, rstd = batch_norm(x, weight, bias, eps).run()
        count = x.size // x.shape[1]
        variance = vg.maximum(1 / vg.square(defer(rstd)) - eps, 0) * count / (count - 1.0)
        for running, found in ((running_mean, defer(mean)), (running_variance, variance)):
            if running is not None:
                (defer(running).astype(vg.float32) * (1 - momentum) + found * momentum).call(running).run()
        return y, mean, rstd
    if running_mean is None or running_variance is None:
        raise vg.UnsupportedError("it has no statistics")
    return (
        given_norm(x, weight, bias, running_mean, running_variance, eps),
        running_mean,
        _rstd_of(running_variance, eps),
    )


def _batch_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_variance: Array | None,
    mean: Array | None,
    rstd: Array | None,
    training: bool,
    eps: float,
    wants: Sequence[bool],
) -> _Results:
    if not training and running_variance is not None:
        mean, rstd = running_mean, _rstd_of(running_variance, eps)
    if mean is None or rstd is None:
        raise vg.UnsupportedError("it has no statistics")
    dy, x, scale, dx = _lines(dy), _lines(x, weight, mean, rstd), 1.0 if weight is None else weight, None
    plain, normed = (each.sum(0) for each in _sums(dy, x, mean, rstd))
    if wants[0] and training:
        shares = (defer(each) * scale / (x.size // x.shape[1]) for each in (plain, normed))
        dx = _gradient_of_x(dy, x, mean, rstd, scale, *shares)
    elif wants[0]:
        dx = _into_order_of(x, defer(dy) * (rstd * scale)[:, None])
    return dx, normed if wants[1] else None, plain if wants[2] else None


CHANNEL_NORMS: dict[str, ArrayFunction] = {
    "native_group_norm": _group_norm_with_statistics,
    "native_group_norm_backward": _group_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
}
