"""The recurrent states that a model sees while its step is recorded, and the steps that update them."""

import functools
from collections.abc import Callable
from typing import NoReturn, cast

import torch
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import Shape
from vkgemm.torch._compiler.recording import opaque_step
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.tensors import as_array, as_tensor, optional_array
from vkgemm.transformers._state.opaque import Opaque
from vkgemm.transformers._state.store import Bounds, Store, Update

StateOf = Callable[[str, Shape], vg.Array]  # one of a layer's states, by its name and one sequence's shape


def _step_of(kernel: Callable[..., vg.Array], *by_token: int) -> Callable[..., Tensor]:
    """The step takes a store and a layer in the place of the kernel's states and bounds.

    x is `[b, tokens, ...]`, and so are those of the other arguments whose places are in `by_token`.
    """

    def step(store: Store, layer: int, x: Tensor, *others: object) -> Tensor:
        if store.updates is not None:
            store.updates.setdefault(layer, []).append(Update(kernel, (x, *others)))
        call = functools.partial(kernel, functools.partial(store.state, layer), store.bounds_for(layer, x.shape[1]))
        if not store.has_token_rows:
            return as_tensor(call(x, *others))
        y = call(_as_rows(x), *(_as_rows(each) if at in by_token else each for at, each in enumerate(others)))
        return as_tensor(y.reshape(1, len(y), *y.shape[2:]))

    step.__name__ = kernel.__name__
    return opaque_step(step)


def _as_rows(tokens: object) -> Tensor:
    return cast(Tensor, tokens).transpose(0, 1)


def _convolution(
    state_of: StateOf, bounds: Bounds, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> vg.Array:
    state = state_of("convolution", tuple(weight.shape))
    y: vg.Array = vg.causal_conv(
        as_array(x), as_array(weight), state, bias=optional_array(bias), activation=activation, **bounds
    )
    return y


def _delta_rule(
    state_of: StateOf, bounds: Bounds, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, norms: bool
) -> vg.Array:
    state = state_of("recurrence", (v.shape[2], k.shape[3], v.shape[3]))
    queries, keys, values, decays, rates = map(as_array, (q, k, v, g, beta))
    y: vg.Array = vg.gated_delta_rule(queries, keys, values, decays, rates, state, normalize_qk=norms, **bounds)
    return y


def _delta_layer(
    state_of: StateOf,
    bounds: Bounds,
    x: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor | None,
    rate: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    dk: int,
    eps: float,
    transpose_heads: bool,
) -> vg.Array:
    """z may have any shape with its elements. The result is `[b, tokens, heads, dv]`."""
    heads, dv = len(rate), len(norm_weight)
    y: vg.Array = vg.gated_delta_layer(
        as_array(x),
        as_array(z).reshape(*x.shape[:2], heads, dv),
        as_array(a),
        as_array(b),
        as_array(conv_weight),
        as_array(rate),
        as_array(dt_bias),
        as_array(norm_weight),
        state_of("convolution", tuple(conv_weight.shape)),
        state_of("recurrence", (heads, dk, dv)),
        conv_bias=optional_array(conv_bias),
        eps=eps,
        transpose_heads=transpose_heads,
        **bounds,
    )
    return y


def _scan(
    state_of: StateOf,
    bounds: Bounds,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    dt_bias: Tensor | None,
    n: int,
    dt_limit: tuple[float, float] | None,
) -> vg.Array:
    """x is `[b, tokens, channels]`, and b and c `[b, tokens, groups * n]`. The result has x's shape."""
    *outer, channels = x.shape
    heads, size = len(a), channels // len(a)
    state = state_of("recurrence", (channels, n) if a.ndim == 2 else (heads, size, n))  # as transformers has it
    y: vg.Array = vg.selective_scan(
        as_array(x).reshape(*outer, heads, size),
        as_array(dt),
        as_array(a),
        as_array(b).reshape(*outer, -1, n),
        as_array(c).reshape(*outer, -1, n),
        state.reshape(-1, heads, size, n),
        d=as_array(d),
        dt_bias=optional_array(dt_bias),
        dt_softplus=True,
        dt_limit=dt_limit,
        **bounds,
    )
    return y.reshape(*outer, channels)


convolution_step, scan_step = _step_of(_convolution), _step_of(_scan, 0, 2, 3)
delta_rule_step, delta_layer_step = _step_of(_delta_rule, 0, 1, 2, 3), _step_of(_delta_layer, 1, 2)


class PendingState(Opaque):
    """What a recurrent layer gets as its state. Only our delta rule can use it."""

    def __init__(self, store: Store, layer: int) -> None:
        super().__init__("its recurrence has no kernel")
        self.store, self.layer = store, layer


class PaddingMask(Opaque):
    """`is_token` `[b, tokens]`, for a model with no attention. transformers would read it to look for padding."""

    ndim = 2

    def __init__(self, is_token: Tensor) -> None:
        super().__init__("it works on its mask by itself")
        self._is_token = is_token

    def __getattr__(self, name: str) -> NoReturn:
        if name == "jax":  # which transformers probes for
            raise AttributeError(name)
        super().__getattr__(name)

    def __getitem__(self, index: tuple[slice | None, ...]) -> Tensor:
        return self._is_token[index]

    def __eq__(self, _: object) -> bool:
        return cast(bool, _NotAll(self.reason))


class _NotAll(Opaque):
    @classmethod
    def __torch_function__(cls, function: Callable[..., object], *_: object) -> bool:  # type: ignore[override]
        require(function is torch.all, "it works on its mask by itself")
        return False


class RecordedStates:
    """The part of a recorded cache that recurrent layers use."""

    store: Store
    served: set[int]  # the layers that have used their state

    def get_conv_state(self, *_: object, **__: object) -> NoReturn:
        raise vg.UnsupportedError("it works on its recurrent state by itself")

    update_conv_state = has_previous_state = get_conv_state

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        require(not state_idx, "a layer has several recurrent states")
        return cast(Tensor, PendingState(self.store, layer_idx))

    def update_recurrent_state(self, recurrent_states: object, *_: object, **__: object) -> Tensor:
        require(isinstance(recurrent_states, PendingState), "its recurrence has no kernel")  # which has updated it
        return cast(Tensor, recurrent_states)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0
