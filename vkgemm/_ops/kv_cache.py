"""A cache of keys and values that lives, is quantized and grows on the device."""

from typing import Any

from vkgemm._engine.array import Array, cleared, device_or_default
from vkgemm._engine.device import Device
from vkgemm._engine.services import alarm_of, require_no_capture
from vkgemm._ops.call import Call, require
from vkgemm._plan.attention.append import plan_append
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.checks import real_number
from vkgemm._plan.copy import PIECE
from vkgemm._plan.layout import as_shape, contiguous
from vkgemm._plan.plan import round_up
from vkgemm._plan.rowwise.rope import Rotation
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS


class KVCache:
    """Room for `capacity` tokens of each sequence. Use it as `attention(q, c.k, c.v, kv_lengths=c.lengths)`."""

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        *,
        k_format: str = "f16",
        v_format: str = "f16",
        device: Device | None = None,
    ) -> None:
        shape = as_shape("KVCache", (batch, kv_heads, capacity, head_dim))
        if min(shape) < 1:
            raise ValueError(f"KVCache: batch, kv_heads, capacity and head_dim must be positive, not {shape}")
        types = [_kv_type(name, format, shape[3]) for name, format in (("k_format", k_format), ("v_format", v_format))]
        device = device_or_default("KVCache", device)
        require_no_capture(device, "making a KVCache")
        self._lengths = cleared(device, contiguous("I32", shape[:1]))
        # Rows are padded, so that an odd head size still allows vector stores.
        stored = (*shape[:3], round_up(shape[3], PIECE))
        self._k, self._v = (cleared(device, contiguous(type, stored))[..., : shape[3]] for type in types)
        self._alarm = alarm_of(device)

    @property
    def k(self) -> Array:
        """All the key slots, `[batch, kv_heads, capacity, head_dim]`."""
        return self._k

    @property
    def v(self) -> Array:
        return self._v

    @property
    def lengths(self) -> Array:
        """The tokens that each sequence holds, as int32 `[batch]`. Write to it to drop tokens."""
        return self._lengths

    def append(
        self, k: Any, v: Any, *, rope_base: float | None = None, rope_style: str = "adjacent", rope_factors: Any = None
    ) -> None:
        """Add `[batch, kv_heads, tokens, head_dim]` after each sequence's last token, and advance the lengths.

        With `rope_base`, each key is first turned as `rope` would, by its position in the cache.
        A sequence with too little room is left as it was, and the next synchronization or readback raises.
        """
        op, rotation = "KVCache.append", None
        require(op, k=k, v=v)
        if rope_base is not None:
            rotation = Rotation(real_number(op, "rope_base", rope_base, 1), rope_style)
        elif rope_factors is not None or rope_style != "adjacent":
            raise ValueError(f"{op}: rope_style and rope_factors need a rope_base")
        k, v, rope_factors = map(self._apart, (k, v, rope_factors))
        inputs = (self._k, self._v, k, v, self._lengths, self._alarm, rope_factors)
        Call(op, plan_append, inputs, None, rotation).run()

    def reset(self) -> None:
        """Empty every sequence."""
        self._lengths._clear()

    def _apart(self, source: Any) -> Any:
        """A copy of a view of this cache, which the append might otherwise write before it has read it."""
        is_own = isinstance(source, Array) and source._buffer in (self._k._buffer, self._v._buffer)
        return source.astype(source.dtype) if is_own else source

    def __repr__(self) -> str:
        return f"KVCache(shape={self._k.shape}, k_format={self._k.format!r}, v_format={self._v.format!r})"


def _kv_type(name: str, format: object, head_dim: int) -> str:
    type = format.upper() if isinstance(format, str) else None
    if type is None or type not in KV_TYPES:
        raise ValueError(f"KVCache: {name} must be one of {', '.join(KV_TYPES)}, not {format!r}")
    if type in FORMATS and head_dim % CHUNK_WEIGHTS:
        raise ValueError(
            f"KVCache: {type} needs a head_dim that is a multiple of {CHUNK_WEIGHTS}, not {head_dim}; use f16"
        )
    return type
