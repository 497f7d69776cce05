"""One layer's pages of keys and values. Who has which is the caller's business."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vkgemm._engine.array import Array, asarray, cleared, zeros
from vkgemm._engine.device import Device
from vkgemm._ops.attention_step import Held, attend_at_once
from vkgemm._ops.call import Call, as_indices, require
from vkgemm._ops.heads import HeadSteps
from vkgemm._ops.kv_cache import kv_type, latent_size
from vkgemm._plan.attention.append import plan_write
from vkgemm._plan.copy import PIECE
from vkgemm._plan.layout import Shape, contiguous
from vkgemm._plan.plan import round_up
from vkgemm._weights.formats import FORMATS

ARRIVALS = 1024  # counters, for a step whose few heads are split among the GPU's units


class Pages:
    def __init__(
        self, device: Device, shape: Shape, k_format: str, v_format: str, latent_dim: int | None = None
    ) -> None:
        """With `latent_dim`, each value is the start of its key, as in a `KVCache`."""
        types = kv_type("k_format", k_format, shape[3]), kv_type("v_format", v_format, shape[3])
        stored = (*shape[:3], round_up(shape[3], PIECE))  # so that an odd head size still allows vector stores
        self.is_latent = latent_dim is not None
        value_size = latent_size(latent_dim, shape[3], list(types)) if self.is_latent else shape[3]
        self.k = cleared(device, contiguous(types[0], stored))[..., : shape[3]]
        self.v = (self.k if self.is_latent else cleared(device, contiguous(types[1], stored)))[..., :value_size]
        self._arrivals = cleared(device, contiguous("I32", (ARRIVALS,)))

    def attend_at_once(
        self,
        new: tuple[Array, Array, Array | None],
        block_table: Array,
        lengths: Array,
        steps: HeadSteps,
        options: Mapping[str, object],
    ) -> Array | None:
        """As `KVCache.attend` on q, k and v, if one dispatch can do it. With None, nothing has been done.

        `lengths` count the new tokens, and are 0 for an idle sequence. Every entry of the table must be a page, and
        no sequence may read a page that another writes.
        """
        return attend_at_once(
            new, Held(self.k, self.v, lengths, None, self._arrivals, False, block_table), steps, options
        )

    def writing(self, op: str, k: Any, v: Any, slots: Any) -> Call:
        """A slot is a page's number times its size, plus a place in it."""
        require(op, k=k, **({} if self.is_latent else {"v": v}))
        return Call(op, plan_write, (self.k, self.v, self.apart(k), self.apart(v), as_indices(op, slots)), None, op)

    def apart(self, source: Any) -> Any:
        """A copy of a view of these pages, which a write might otherwise change before it is read."""
        is_own = isinstance(source, Array) and source._buffer in (self.k._buffer, self.v._buffer)
        return source.astype(source.dtype) if is_own else source

    def copy_page(self, source: int, target: int) -> None:
        for each in (*_parts_by_page(self.k), *([] if self.is_latent else _parts_by_page(self.v))):
            each[target] = each[source]

    @staticmethod
    def clear(layers: Sequence["Pages"], pages: Sequence[int]) -> None:
        (_, heads, size, head_dim), device = layers[0].k.shape, layers[0].k.device
        slots = asarray((np.array(pages)[:, None] * size + np.arange(size)).reshape(-1), device=device)
        row = zeros(round_up(head_dim, PIECE), device=device)[:head_dim]
        blank = row._view(row._layout.broadcast((1, heads, len(slots), head_dim)))
        for each in layers:
            each.writing("PagedKVCache.free", blank, blank, slots).run()


def _parts_by_page(pages: Array) -> list[Array]:
    """Dense arrays with a page in each entry. A quantized page is whole bands, and its rows' exponents lie apart."""
    layout = pages._layout
    if not layout.quantized:
        return [pages]
    count, ends = layout.shape[0], FORMATS[layout.type].exponents_offset(layout.stored_rows, layout.shape[3])
    spans = ((0, ends), (ends, layout.stored_rows))
    return [
        Array(pages.device, pages._buffer, contiguous("I32", (count, size // count // 4)), at) for at, size in spans
    ]
