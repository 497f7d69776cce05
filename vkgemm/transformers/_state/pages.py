"""The state of many sequences, on pages and in rows, and the inputs of a step that say whose each token is."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._backend import GraphCache, HeadSteps, Pages, Shape, ceil_div
from vkgemm.transformers._state.store import AttentionOptions, Bounds, Store

Words = TypeVar("Words", vg.Array, NDArray[np.int32])


class Chunk(NamedTuple):
    """A sequence's part of a step. An idle row of recurrent states has one with no tokens."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]


class StepSize(NamedTuple):
    tokens: int
    rows: int
    width: int  # of the block table
    is_ragged: bool  # or else each row has one token, which is padding if its chunk has none

    @property
    def words(self) -> int:
        return 3 * self.tokens + (3 + self.width) * self.rows + 1


class StepInputs(Generic[Words]):
    """The parts of one array, so that one upload brings them all."""

    def __init__(self, size: StepSize, packed: Words) -> None:
        ends: list[int] = np.cumsum(
            [size.tokens] * 3 + [size.rows] * 2 + [size.rows + 1, size.rows * size.width]
        ).tolist()
        parts = (packed[first:end] for first, end in zip([0, *ends], ends, strict=False))
        self.size = size
        self.packed: Words = packed
        self.ids: Words = next(parts)
        self.positions: Words = next(parts)
        self.slots: Words = next(parts)
        self.lasts: Words = next(parts)
        self.lengths: Words = next(parts)
        self.offsets: Words = next(parts)
        self.table: Words = next(parts).reshape(size.rows, size.width)


def packed(size: StepSize, chunks: Sequence[Chunk], page: int) -> NDArray[np.int32]:
    """A step's inputs on the host, padded to a size."""
    host = StepInputs(size, np.zeros(size.words, np.int32))
    counts, starts = np.array([(len(each.tokens), each.start) for each in chunks]).T
    for row, each in zip(host.table, chunks, strict=False):
        row[: len(each.pages)] = each.pages
    ends, owners = counts.cumsum(), np.repeat(np.arange(len(chunks)), counts)
    positions = np.arange(total := ends[-1]) + (starts - ends + counts)[owners]
    places = np.arange(total) if size.is_ragged else owners
    host.ids[places], host.positions[places] = [token for each in chunks for token in each.tokens], positions
    host.slots[:] = -1
    host.slots[places] = host.table[owners, positions // page] * page + positions % page
    host.lasts[: len(ends)], host.lengths[: len(ends)] = places[np.maximum(ends - 1, 0)], starts + counts
    host.offsets[1 : len(ends)], host.offsets[len(ends) :] = ends[:-1], total
    return host.packed


def _as_rows(tokens: object) -> vg.Array:
    """From what broadcasts to `[1, heads, tokens, d]`, a view with the tokens first."""
    array = cast(vg.Array, tokens)
    return array[(None,) * (4 - array.ndim)].transpose(2, 1, 0, 3)


class PagedStore(Store):
    capacity = 1 << 29
    inputs: StepInputs[vg.Array]  # of the step in hand

    def __init__(self, device: vg.Device, pages: int, page_size: int, rows: int = 0, saved_rows: int = 0) -> None:
        """A step's first chunk has the first of `rows` recurrent states, and so on. No step touches the saved ones."""
        self.device, self.pages, self.page_size, self.rows, self.saved_rows = device, pages, page_size, rows, saved_rows
        self.layers: dict[int, Pages] = {}
        self.states: dict[tuple[int, str], vg.Array] = {}
        self._copying = GraphCache[vg.Array, None]().add(None, device, vg.zeros((2, 1), vg.int32, device=device))

    @property
    def has_token_rows(self) -> bool:
        return not self.inputs.size.is_ragged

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
        if layer not in self.layers:
            shape = (self.pages, k.shape[1], self.page_size, k.shape[3])
            self.layers[layer] = Pages(k.device, shape, format, format, out.shape[3] if v is None else None)
        pages, inputs = self.layers[layer], self.inputs
        if self.has_token_rows:
            new = _as_rows(q), _as_rows(k), None if v is None else _as_rows(v)
            by_row = steps if steps.cos is None else steps._replace(cos=_as_rows(steps.cos), sin=_as_rows(steps.sin))
            given = {**options, "out": _as_rows(out)}
            if pages.attend_at_once(new, inputs.table, inputs.lengths, by_row, given) is not None:
                return
        pages.writing("a step", steps.on_keys(k), v, inputs.slots).run()
        self.attend_again(layer, steps.on_queries(q), out, options)

    def attend_again(self, layer: int, q: vg.Array, out: vg.Array, options: AttentionOptions) -> None:
        pages, inputs = self.layers[layer], self.inputs
        if self.has_token_rows:  # which needs no schedule
            q, out = _as_rows(q), _as_rows(out)
        vg.attention(
            q,
            pages.k,
            pages.v,
            causal=True,
            block_table=inputs.table,
            kv_lengths=inputs.lengths,
            q_offsets=inputs.offsets if inputs.size.is_ragged else None,
            out=out,
            **options,
        )

    def state(self, layer: int, name: str, shape: Shape) -> vg.Array:
        if (layer, name) not in self.states:
            self.states[layer, name] = vg.zeros((self.rows + self.saved_rows, *shape), np.float32, device=self.device)
        return self.states[layer, name][: self.inputs.size.rows]

    def bounds_for(self, layer: int, tokens: int) -> Bounds:
        bounds = self.inputs.lengths if self.has_token_rows else self.inputs.offsets  # the kernels clamp a length
        bounds = bounds * 0 if self.is_rehearsal else bounds
        return {"lengths": bounds} if self.has_token_rows else {"offsets": bounds}

    def copy_states(self, source: int | None, target: int) -> None:
        """From one row to another. None gives a new sequence's zeros."""

        def copy(rows: vg.Array) -> None:
            for each in self.states.values():
                each[rows[1]] = each[rows[0]]

        past_the_end = self.rows + self.saved_rows  # which reads as zeros
        self._copying.inputs.copy_from(np.array([[past_the_end if source is None else source], [target]], np.int32))
        self._copying.run(copy)

    def page_bytes(self) -> int:
        """The size of a page over all layers, once a step has run."""
        return ceil_div(
            sum(each.k.nbytes + each.v.nbytes * (not each.is_latent) for each in self.layers.values()), self.pages
        )
