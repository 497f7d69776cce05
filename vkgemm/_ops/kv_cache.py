"""A cache of keys and values that lives, is quantized and grows on the device."""

from typing import Any

from vkgemm._engine.array import Array, cleared, device_or_default
from vkgemm._engine.device import Device
from vkgemm._engine.launch import prepare
from vkgemm._engine.services import alarm_of, require_no_capture
from vkgemm._ops.attention import attention
from vkgemm._ops.call import Call, describe, require, shape_of
from vkgemm._ops.general.creation import arange
from vkgemm._ops.rowwise import rope
from vkgemm._plan.attention.append import plan_append
from vkgemm._plan.attention.arguments import parse_options
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.attention.step import MOST_GROUP, is_addressable, plan_step, stepping_for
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
        types = [kv_type(name, format, shape[3]) for name, format in (("k_format", k_format), ("v_format", v_format))]
        device = device_or_default("KVCache", device)
        require_no_capture(device, "making a KVCache")
        self._lengths = cleared(device, contiguous("I32", shape[:1]))
        # Rows are padded, so that an odd head size still allows vector stores.
        stored = (*shape[:3], round_up(shape[3], PIECE))
        self._k, self._v = (cleared(device, contiguous(type, stored))[..., : shape[3]] for type in types)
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
        """The tokens that each sequence holds, as int32 `[batch]`. Write to it to drop tokens."""
        return self._lengths

    def append(
        self, k: Any, v: Any, *, rope_base: float | None = None, rope_style: str = "adjacent", rope_factors: Any = None
    ) -> None:
        """Add `[batch, kv_heads, tokens, head_dim]` after each sequence's last token, and advance the lengths.

        With `rope_base`, each key is first turned as `rope` would, by its position in the cache.
        A sequence with too little room is left as it was, and the next synchronization or readback raises.
        """
        self._appending(
            "KVCache.append", k, v, _rotation("KVCache.append", rope_base, rope_style, rope_factors), rope_factors
        ).run()

    def attend(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        rope_base: float | None = None,
        rope_style: str = "adjacent",
        rope_factors: Any = None,
        **options: Any,
    ) -> Any:
        """Append k and v, and give the causal attention of q, which is of the same tokens, over the whole cache.

        With `rope_base`, q and k are first turned by their positions. `options` are those of `attention`.
        One token of each sequence usually takes a single dispatch.
        """
        op = "KVCache.attend"
        require(op, q=q, k=k, v=v)
        rotation = _rotation(op, rope_base, rope_style, rope_factors)
        if step := self._step(q, k, v, rotation, rope_factors, options):
            return step.run()
        options = {"causal": True, **options, "kv_lengths": self._lengths}
        appending = self._appending(op, k, v, rotation, rope_factors)
        attending = describe(op, attention, (q, self._k, self._v), options)
        for call in (appending, attending):
            prepare(call.device, call.request)  # so that a mistake leaves the cache as it was
        queries, tokens = shape_of(attending.inputs[0])[2], shape_of(appending.inputs[2])[2]
        if queries != tokens:
            raise ValueError(f"{op}: q has {queries} tokens, but k and v have {tokens}; call append and attention")
        if attending.on_host:
            require_no_capture(attending.device, "a call with host arrays")
        if rotation:
            positions = self._lengths[:, None] + arange(tokens, device=attending.device)
            q = rope(q, positions, base=rotation.base, style=rotation.style, factors=rope_factors)
        else:
            q = self._apart(q)
        appending.run()
        return attention(q, self._k, self._v, **options)

    def reset(self) -> None:
        """Empty every sequence."""
        self._lengths._clear()

    def _appending(self, op: str, k: Any, v: Any, rotation: Rotation | None, factors: Any) -> Call:
        require(op, k=k, v=v)
        k, v, factors = map(self._apart, (k, v, factors))
        return Call(op, plan_append, (self._k, self._v, k, v, self._lengths, self._alarm, factors), None, rotation)

    def _step(self, q: Any, k: Any, v: Any, rotation: Rotation | None, factors: Any, options: Any) -> Call | None:
        """The one dispatch, if it can do all that is asked."""
        out, inputs = options.get("out"), [each for each in (q, k, v, factors) if each is not None]
        if options.keys() - {"scale", "out", "qk_precision"} or any(type(each) is not Array for each in inputs):
            return None
        written = [self._k._buffer, self._v._buffer]
        if out is not None:
            if type(out) is not Array or out.shape != q.shape or out._buffer in written:
                return None
            written.append(out._buffer)
        stepping = stepping_for(self._k.device.caps, *(each._layout for each in (q, k, v, self._k, self._v)))
        if not stepping or any(each._buffer in written for each in inputs):
            return None
        if out is not None and not is_addressable(out._layout):
            return None
        precision = options.get("qk_precision", "float32")  # the step's own is float32, which serves for either
        scale = parse_options(options.get("scale"), None, True, None, False, None, precision).scale
        state = (self._k, self._v, self._lengths, self._alarm, self._arrivals)
        return Call("KVCache.attend", plan_step, (q, k, v, *state, factors), out, (stepping, rotation, scale))

    def _apart(self, source: Any) -> Any:
        """A copy of a view of this cache, which the append might otherwise write before it has read it."""
        is_own = isinstance(source, Array) and source._buffer in (self._k._buffer, self._v._buffer)
        return source.astype(source.dtype) if is_own else source

    def __repr__(self) -> str:
        return f"KVCache(shape={self._k.shape}, k_format={self._k.format!r}, v_format={self._v.format!r})"


def _rotation(op: str, base: float | None, style: str, factors: Any) -> Rotation | None:
    if base is None and (factors is not None or style != "adjacent"):
        raise ValueError(f"{op}: rope_style and rope_factors need a rope_base")
    return None if base is None else Rotation(real_number(op, "rope_base", base, 1), style)


def kv_type(name: str, format: object, head_dim: int) -> str:
    type = format.upper() if isinstance(format, str) else None
    if type is None or type not in KV_TYPES:
        raise ValueError(f"KVCache: {name} must be one of {', '.join(KV_TYPES)}, not {format!r}")
    if type in FORMATS and head_dim % CHUNK_WEIGHTS:
        raise ValueError(
            f"KVCache: {type} needs a head_dim that is a multiple of {CHUNK_WEIGHTS}, not {head_dim}; use f16"
        )
    return type
