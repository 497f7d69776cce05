"""The state of a few sequences in every layer, at fixed addresses. The device counts their tokens."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike
from torch import Tensor

import vkgemm as vg
from vkgemm._backend import HeadSteps, Shape, keep_lengths_in, round_up
from vkgemm.torch._device.errors import require
from vkgemm.torch._device.faults import checked
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.torch._dispatch.dispatch_cache import run_cached
from vkgemm.transformers._state.store import AttentionOptions, Bounds, Store


class Slots(Store):
    """Room for `capacity` tokens of each sequence. The layers in `rings` keep only their last so many.

    `devices` has that of each layer.
    """

    def __init__(
        self,
        devices: Sequence[vg.Device],
        batch: int,
        capacity: int,
        rings: Mapping[int, int] = {},
        latents: Collection[int] = (),
    ) -> None:
        self.batch, self.capacity, self.devices, self.latents = batch, capacity, devices, latents
        self.rings = {layer: size for layer, size in rings.items() if size < capacity}
        # In one array for each device, so that one dispatch sets them all. Each layer's start on 16 bytes.
        self._lengths = self._on_each_device((len(devices), round_up(batch, 4)), np.int32)
        self.layers: dict[int, vg.KVCache] = {}
        self.states: dict[int, dict[str, vg.Array]] = {}  # of the recurrent layers
        self.length: int | None = 0  # that the device has, if that is known
        # Of the step in hand: how many of its tokens are not padding, and which keys count if some do not.
        self._counts = self._on_each_device((batch,), np.int32)
        self._masks: dict[vg.Device, vg.Array] = {}
        self.is_masked = False

    def _on_each_device(self, shape: Shape, dtype: DTypeLike) -> dict[vg.Device, vg.Array]:
        return {each: vg.zeros(shape, dtype, device=each) for each in dict.fromkeys(self.devices)}

    def set_counts(self, count: int) -> None:
        for each in self._counts.values():
            each[...] = count

    def set_mask(self, mask: vg.Array | None) -> None:
        """`[batch, tokens so far]`, or None if every key counts."""
        self.is_masked = mask is not None
        if mask is not None:
            self._masks = self._masks or self._on_each_device((self.batch, self.capacity), np.bool_)
            for device, each in self._masks.items():
                each[:, : mask.shape[1]] = mask.to_device(device)

    def of_layer(self, layer: int, keys: vg.Array, format: str, latent_dim: int | None = None) -> vg.KVCache:
        if layer not in self.layers:
            _, heads, _, size = keys.shape
            cache = vg.KVCache(
                self.batch,
                heads,
                self.rings.get(layer, self.capacity),
                size,
                k_format=format,
                v_format=format,
                ring=layer in self.rings,
                latent_dim=latent_dim,
                device=self.devices[layer],
            )
            keep_lengths_in(cache, self._lengths[self.devices[layer]][layer, : self.batch])
            self.layers[layer] = cache
        return self.layers[layer]

    def _masked(self, layer: int, options: AttentionOptions) -> AttentionOptions:
        return {**options, "mask": self._masks[self.devices[layer]][:, None, None]} if self.is_masked else options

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
        self._check_query(layer, q, options)
        self.of_layer(layer, k, format, out.shape[3] if v is None else None).attend(
            q,
            k,
            v,
            out=out,
            cos=steps.cos,
            sin=steps.sin,
            rotary_dim=steps.rotary_dim,
            q_norm=steps.q_norm,
            k_norm=steps.k_norm,
            norm_eps=steps.eps,
            **self._masked(layer, options),
        )

    def _check_query(self, layer: int, q: vg.Array, options: AttentionOptions) -> None:
        require(q.device is self.devices[layer], "it shares keys between layers that are on different devices")
        reach = options.get("window", (self.capacity,))[0] + q.shape[2]
        require(reach <= self.rings.get(layer, reach), "its mask sees more than its cache's sliding window")

    def attend_again(self, layer: int, q: vg.Array, out: vg.Array, options: AttentionOptions) -> None:
        self._check_query(layer, q, options)
        cache = self.layers[layer]
        vg.attention(
            q,
            cache.k,
            cache.v,
            kv_lengths=cache.lengths,
            ring=cache.ring,
            causal=True,
            out=out,
            **self._masked(layer, options),
        )

    def state(self, layer: int, name: str, shape: Shape) -> vg.Array:
        states = self.states.setdefault(layer, {})
        if name not in states:
            states[name] = vg.zeros((self.batch, *shape), np.float32, device=self.devices[layer])
        return states[name]

    def bounds_for(self, layer: int, tokens: int) -> Bounds:
        return {"lengths": self._counts[self.devices[layer]]} if tokens > 1 else {}  # one token has no padding

    def set_states(self, layer: int, states: Mapping[str, vg.Array]) -> None:
        """Copies a recurrent layer's states in. Any that is not given starts from zeros."""
        for name in self.states.get(layer, {}).keys() - states.keys():
            self.states[layer][name][...] = 0
        for name, each in states.items():
            self.state(layer, name, each.shape[1:]).copy_from(each)

    def set_length(self, length: int) -> None:
        if length != self.length:
            self.length = None
            for each in self._lengths.values():
                each[...] = length
            self.length = length


def reorder(state: vg.Array, order: Tensor) -> None:
    """Gives each sequence the state of the one that `order` names for it."""
    rows = as_tensor(state)
    run_cached(_reorder, rows, order.to(rows.device))


def _reorder(state: Tensor, order: Tensor) -> None:
    rows = as_array(state)
    rows.copy_from(rows[checked(as_array(order), len(rows))])
