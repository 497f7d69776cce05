"""A cache of keys and values on pages, which sequences take as they grow and share when they are copied."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vkgemm._core.errors import CacheFullError
from vkgemm._engine.array import Array, cleared, device_or_default
from vkgemm._engine.device import Device
from vkgemm._engine.services import is_capturing, require_no_capture
from vkgemm._ops.attention import attention
from vkgemm._ops.call import describe, require
from vkgemm._ops.kv_cache import prepare_attend
from vkgemm._ops.pages import Pages
from vkgemm._plan.attention.batch import LEAST_PAGE, is_page_size
from vkgemm._plan.checks import whole_number
from vkgemm._plan.layout import contiguous
from vkgemm._plan.plan import ceil_div

_MOST = 2**29 - 1


class PagedKVCache:
    """`pages` pages of `page_size` tokens in each layer, for up to `sequences` sequences of `capacity` tokens.

    `extend` says on the host which sequences get a step's tokens. `attend` then needs only the device.
    """

    def __init__(
        self,
        sequences: int,
        kv_heads: int,
        capacity: int,
        head_dim: int,
        *,
        pages: int,
        page_size: int = 16,
        layers: int = 1,
        k_format: str = "f16",
        v_format: str = "f16",
        device: Device | None = None,
    ) -> None:
        op, sizes = "PagedKVCache", {"sequences": sequences, "kv_heads": kv_heads, "capacity": capacity}
        sizes |= {"head_dim": head_dim, "pages": pages, "page_size": page_size, "layers": layers}
        for name, size in sizes.items():
            whole_number(op, name, size, 1, _MOST)
        if not is_page_size(page_size):
            raise ValueError(f"{op}: page_size must be a power of two from {LEAST_PAGE}, not {page_size}")
        device = device_or_default(op, device)
        require_no_capture(device, "making a PagedKVCache")
        shape = (int(pages), int(kv_heads), int(page_size), int(head_dim))
        self._layers = [Pages(device, shape, k_format, v_format) for _ in range(layers)]
        self._device, self._page, self._capacity = device, int(page_size), capacity
        self._table = cleared(device, contiguous("I32", (int(sequences), ceil_div(int(capacity), self._page))))
        self._table[...] = -1
        # In one array, for one upload: the lengths, the offsets and the slots.
        self._state = cleared(device, contiguous("I32", (int(2 * sequences + 1 + pages * page_size),)))
        self._state[2 * sequences + 1 :] = -1
        self._owned: list[list[int]] = [[] for _ in range(sequences)]
        self._lengths = np.zeros(sequences, np.int32)
        self._users = np.zeros(pages, np.int32)
        self._free = list(reversed(range(pages)))
        self._step_tokens = 0

    @property
    def k(self) -> list[Array]:
        """Each layer's pages, `[pages, kv_heads, page_size, head_dim]`."""
        return [each.k for each in self._layers]

    @property
    def v(self) -> list[Array]:
        return [each.v for each in self._layers]

    @property
    def block_table(self) -> Array:
        return self._table

    @property
    def lengths(self) -> Array:
        return self._state[: len(self._owned)]

    @property
    def q_offsets(self) -> Array:
        """Where each sequence's tokens start in the step, and where the last ends."""
        return self._state[len(self._owned) : 2 * len(self._owned) + 1]

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def extend(self, counts: Mapping[int, int]) -> Any:
        """Start a step that gives each of these sequences so many more tokens, packed in the order of their numbers.

        Gives those tokens' positions, as an int32 ndarray. Without room for all, it raises and changes nothing.
        """
        op, page, added = "PagedKVCache.extend", self._page, np.zeros_like(self._lengths)
        if not isinstance(counts, Mapping):
            raise TypeError(f"{op}: counts must map sequences to numbers of tokens, not {counts!r}")
        for sequence, count in counts.items():
            added[self._checked(op, sequence)] = whole_number(op, "each count", count, 0, _MOST)
        growing, ends = np.flatnonzero(added), self._lengths + added
        if ends.max() > self._capacity:
            raise CacheFullError(f"{op}: sequence {ends.argmax()} would pass the capacity of {self._capacity} tokens")
        tails = [self._owned[each][-1] for each in growing if self._lengths[each] % page]
        shared, writers = np.unique(np.array(tails, int), return_counts=True)
        needed = np.minimum(writers, self._users[shared] - 1).sum() + (-(-ends // page) + -self._lengths // page).sum()
        if needed > len(self._free):
            raise CacheFullError(f"{op}: the step needs {needed} more pages, and {len(self._free)} are free")
        positions, slots = [np.zeros(0, int)], [np.zeros(0, int)]
        for each in growing:
            positions.append(np.arange(self._lengths[each], ends[each]))
            self._grow(int(each), int(ends[each]))
            first = positions[-1][0] // page
            slots.append(
                np.array(self._owned[each][first:])[positions[-1] // page - first] * page + positions[-1] % page
            )
        self._start_step(added, np.concatenate(slots))
        return np.concatenate(positions).astype(np.int32)

    def append(self, k: Any, v: Any, *, layer: int = 0, slots: Any = None) -> None:
        """Write `[1, kv_heads, tokens, head_dim]` to the step's slots, or to those given. Tokens past the step's, and
        slots out of range, are dropped."""
        self._appending("PagedKVCache.append", k, v, layer, slots).run()

    def attend(self, q: Any, k: Any, v: Any, *, layer: int = 0, **options: Any) -> Any:
        """Append k and v, and give q's causal attention. All are `[1, heads, tokens, head_dim]`, and may be padded."""
        op = "PagedKVCache.attend"
        require(op, q=q)
        appending, pages = self._appending(op, k, v, layer, None), self._layers[layer]
        options = {"causal": True, **options, "kv_lengths": self.lengths, "q_offsets": self.q_offsets}
        attending = describe(op, attention, (pages.apart(q), pages.k, pages.v), options | {"block_table": self._table})
        prepare_attend(op, appending, attending)
        appending.run()
        return attending.run()

    def truncate(self, sequence: int, length: int) -> None:
        """Keep the sequence's first tokens. Like `free` and `copy`, it ends the step."""
        op = "PagedKVCache.truncate"
        sequence = self._checked(op, sequence)
        length = whole_number(op, "length", length, 0, int(self._lengths[sequence]))
        self._assign(sequence, self._owned[sequence][: ceil_div(length, self._page)], length)

    def free(self, sequence: int) -> None:
        self._assign(self._checked("PagedKVCache.free", sequence), [], 0)

    def copy(self, source: int, target: int) -> None:
        """Replace the target's tokens with the source's. They share pages until either writes to one."""
        source, target = (self._checked("PagedKVCache.copy", each) for each in (source, target))
        self._assign(target, self._owned[source].copy(), int(self._lengths[source]))

    def _checked(self, op: str, sequence: Any) -> int:
        require_no_capture(self._device, op)
        return whole_number(op, "a sequence", sequence, 0, len(self._owned) - 1)

    def _appending(self, op: str, k: Any, v: Any, layer: int, slots: Any) -> Any:
        pages = self._layers[whole_number(op, "layer", layer, 0, len(self._layers) - 1)]
        if slots is not None:
            return pages.writing(op, k, v, slots)
        require(op, k=k)
        tokens = (np.shape(k)[2:] or (0,))[0]
        if tokens < self._step_tokens and not is_capturing(self._device):
            raise ValueError(f"{op}: the step has {self._step_tokens} tokens, but k has only {tokens}")
        return pages.writing(op, k, v, self._state[2 * len(self._owned) + 1 :][:tokens])

    def _grow(self, sequence: int, length: int) -> None:
        owned, kept = self._owned[sequence], len(self._owned[sequence])
        if self._lengths[sequence] % self._page and self._users[owned[-1]] > 1:
            kept -= 1
            shared, owned[-1] = owned[-1], self._free.pop()
            self._users[shared] -= 1
            for each in self._layers:
                each.copy_page(shared, owned[-1])
        owned += [self._free.pop() for _ in range(ceil_div(length, self._page) - len(owned))]
        self._lengths[sequence] = length
        if kept < len(owned):
            self._users[owned[kept:]] = 1
            self._table[sequence, kept : len(owned)] = owned[kept:]

    def _assign(self, sequence: int, pages: list[int], length: int) -> None:
        old, self._owned[sequence], self._lengths[sequence] = self._owned[sequence], pages, length
        self._users[pages] += 1
        self._users[old] -= 1
        if unused := [each for each in old if not self._users[each]]:
            # A step may be started and never written. Even then its sequences see none of another's keys.
            Pages.clear(self._layers, unused)
            self._free += unused
        self._table[sequence] = pages + [-1] * (self._table.shape[1] - len(pages))
        self._start_step(np.zeros_like(self._lengths), np.zeros(0, int))

    def _start_step(self, added: Any, slots: Any) -> None:
        spent = np.full(max(self._step_tokens - len(slots), 0), -1)
        state = np.concatenate([self._lengths, [0], added.cumsum(), slots, spent])
        self._state[: len(state)], self._step_tokens = state, len(slots)

    def __repr__(self) -> str:
        first = self._layers[0]
        return f"PagedKVCache(shape={first.k.shape}, layers={len(self._layers)}, free_pages={len(self._free)})"
