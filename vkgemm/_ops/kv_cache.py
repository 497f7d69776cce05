"""A cache of keys and values that lives, is quantized and grows on the device."""

from typing import Any

from numpy.typing import ArrayLike

from vkgemm._engine.array import Array, cleared, device_or_default
from vkgemm._engine.device import Device
from vkgemm._engine.launch import is_prepared, prepare
from vkgemm._engine.services import alarm_of, require_no_capture
from vkgemm._ops.attention import attention
from vkgemm._ops.attention_step import Held, attend_at_once
from vkgemm._ops.call import Call, describe, require, shape_of
from vkgemm._ops.general.creation import arange
from vkgemm._ops.heads import HeadSteps
from vkgemm._ops.rowwise import rope
from vkgemm._plan.attention.append import plan_append
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.attention.step import MOST_GROUP
from vkgemm._plan.checks import real_number, whole_number
from vkgemm._plan.copy import PIECE
from vkgemm._plan.layout import as_shape, contiguous
from vkgemm._plan.plan import round_up
from vkgemm._plan.rowwise.rope import Rotation
from vkgemm._weights.formats import CHUNK_WEIGHTS, FORMATS


class KVCache:
    """Room for `capacity` tokens of each sequence. Use it as `attention(q, c.k, c.v, kv_lengths=c.lengths)`.

    A `ring` keeps only its last `capacity` tokens, for a sliding window. With `latent_dim`, each value is the first so
    many elements of its key, and takes no room of its own.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        *,
        k_format: str = "f16",
        v_format: str = "f16",
        ring: bool = False,
        latent_dim: int | None = None,
        device: Device | None = None,
    ) -> None:
        shape = as_shape("KVCache", (batch, kv_heads, capacity, head_dim))
        if min(shape) < 1:
            raise ValueError(f"KVCache: batch, kv_heads, capacity and head_dim must be positive, not {shape}")
        types = [kv_type(name, format, shape[3]) for name, format in (("k_format", k_format), ("v_format", v_format))]
        self._ring, self._is_latent = bool(ring), latent_dim is not None
        value_size = latent_size(latent_dim, shape[3], types) if self._is_latent else shape[3]
        device = device_or_default("KVCache", device)
        require_no_capture(device, "making a KVCache")
        self._lengths = cleared(device, contiguous("I32", shape[:1]))
        # Rows are padded, so that an odd head size still allows vector stores.
        stored = (*shape[:3], round_up(shape[3], PIECE))
        self._k = cleared(device, contiguous(types[0], stored))[..., : shape[3]]
        self._v = (self._k if self._is_latent else cleared(device, contiguous(types[1], stored)))[..., :value_size]
        self._alarm = alarm_of(device)
        self._arrivals = cleared(device, contiguous("I32", (shape[0], 1 + shape[1] * MOST_GROUP)))

    @property
    def k(self) -> Array:
        """All the key slots, `[batch, kv_heads, capacity, head_dim]`."""
        return self._k

    @property
    def v(self) -> Array:
        return self._v

    @property
    def lengths(self) -> Array:
        """The tokens that each sequence has had, as int32 `[batch]`. Write to it to drop tokens."""
        return self._lengths

    @property
    def ring(self) -> bool:
        """Whether token t lies in slot `t % capacity`."""
        return self._ring

    def append(
        self,
        k: Any,
        v: Any = None,
        *,
        rope_base: float | None = None,
        rope_style: str = "adjacent",
        rope_factors: Any = None,
    ) -> None:
        """Add `[batch, kv_heads, tokens, head_dim]` after each sequence's last token, and advance the lengths.

        With `rope_base`, each key is first turned as `rope` would, by its position in the cache.
        A sequence with too little room is left as it was, and the next synchronization or readback raises.
        """
        op = "KVCache.append"
        self._check_new(op, k, v)
        self._appending(op, k, v, _rotation(op, rope_base, rope_style, rope_factors), rope_factors).run()

    def attend(
        self,
        q: Any,
        k: Any,
        v: Any = None,
        *,
        rope_base: float | None = None,
        rope_style: str = "adjacent",
        rope_factors: Any = None,
        cos: ArrayLike | None = None,
        sin: ArrayLike | None = None,
        rotary_dim: int | None = None,
        q_norm: ArrayLike | None = None,
        k_norm: ArrayLike | None = None,
        norm_eps: float = 1e-5,
        **options: Any,
    ) -> Any:
        """Append k and v, and give the causal attention of q, which is of the same tokens, over the whole cache.

        First, `q_norm` and `k_norm` norm each head. Then q and k turn: with `rope_base` by their positions, or by
        `cos` and `sin` as in `rotate`. `options` are those of `attention`.
        Up to eight tokens of each sequence usually take a single dispatch.
        """
        op = "KVCache.attend"
        require(op, q=q)
        self._check_new(op, k, v)
        rotation = _rotation(op, rope_base, rope_style, rope_factors)
        steps = HeadSteps(cos, sin, rotary_dim, q_norm, k_norm, norm_eps)
        steps.check(op)
        if rotation and cos is not None:
            raise ValueError(f"{op}: give rope_base, or cos and sin, not both")
        held = Held(self._k, self._v, self._lengths, self._alarm, self._arrivals, self._ring)
        if (result := attend_at_once((q, k, v), held, steps, options, rotation, rope_factors)) is not None:
            return result
        options = {"causal": True, **options, "kv_lengths": self._lengths, "ring": self._ring}
        appending = self._appending(op, k, v, rotation, rope_factors)
        attending = describe(op, attention, (q, self._k, self._v), options)
        prepare_attend(op, appending, attending)
        if attending.on_host:
            require_no_capture(attending.device, "a call with host arrays")
        if steps.are_any:
            q, k = steps.on_queries(q), steps.on_keys(k)
            appending = self._appending(op, k, v, rotation, rope_factors)
        if rotation:
            positions = self._lengths[:, None] + arange(shape_of(attending.inputs[0])[2], device=attending.device)
            q = rope(q, positions, base=rotation.base, style=rotation.style, factors=rope_factors)
        else:
            q = self._apart(q)
        appending.run()
        return attention(q, self._k, self._v, **options)

    def reset(self) -> None:
        """Empty every sequence."""
        self._lengths._clear()

    def _check_new(self, op: str, k: object, v: object) -> None:
        require(op, k=k, **({} if self._is_latent else {"v": v}))
        if self._is_latent and v is not None:
            raise ValueError(f"{op}: with latent_dim the values are part of the keys, so give no v")

    def _appending(self, op: str, k: Any, v: Any, rotation: Rotation | None, factors: Any) -> Call:
        k, v, factors = map(self._apart, (k, v, factors))
        inputs = (self._k, self._v, k, v, self._lengths, self._alarm, factors)
        return Call(op, plan_append, inputs, None, (rotation, self._ring))

    def _apart(self, source: Any) -> Any:
        """A copy of a view of this cache, which the append might otherwise write before it has read it."""
        is_own = isinstance(source, Array) and source._buffer in (self._k._buffer, self._v._buffer)
        return source.astype(source.dtype) if is_own else source

    def __repr__(self) -> str:
        return f"KVCache(shape={self._k.shape}, k_format={self._k.format!r}, v_format={self._v.format!r})"


def prepare_attend(op: str, appending: Call, attending: Call) -> None:
    """Refuses a mistake in either call before the other runs, so that the cache stays as it was."""
    queries, tokens = shape_of(attending.inputs[0])[2:3], shape_of(appending.inputs[2])[2:3]
    if queries != tokens or not is_prepared(appending.device, appending.request):
        appending.plan()  # `prepare` would check a new kernel on the device before the other call is refused
        attending.plan()
    if queries != tokens:
        raise ValueError(f"{op}: q has {queries[0]} tokens, but k and v have {tokens[0]}; call append and attention")
    for call in (attending, appending):
        prepare(call.device, call.request)


def _rotation(op: str, base: float | None, style: str, factors: Any) -> Rotation | None:
    if base is None and (factors is not None or style != "adjacent"):
        raise ValueError(f"{op}: rope_style and rope_factors need a rope_base")
    return None if base is None else Rotation(real_number(op, "rope_base", base, 1), style)


def latent_size(latent_dim: object, head_dim: int, types: list[str]) -> int:
    if types[0] != types[1] or types[0] in FORMATS:
        raise ValueError(f"KVCache: with latent_dim, both formats must be one of F16, BF16 and F32, not {types}")
    return whole_number("KVCache", "latent_dim", latent_dim, 1, head_dim)


def kv_type(name: str, format: object, head_dim: int) -> str:
    type = format.upper() if isinstance(format, str) else None
    if type is None or type not in KV_TYPES:
        raise ValueError(f"KVCache: {name} must be one of {', '.join(KV_TYPES)}, not {format!r}")
    if type in FORMATS and head_dim % CHUNK_WEIGHTS:
        raise ValueError(
            f"KVCache: {type} needs a head_dim that is a multiple of {CHUNK_WEIGHTS}, not {head_dim}; use f16"
        )
    return type
