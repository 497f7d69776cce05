"""The state of many sequences, on pages and in rows, and the inputs of a step that say whose each token is."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._backend import GraphCache, HeadSteps, Pages, Shape
from vkgemm.torch._device.errors import require
from vkgemm.transformers._state.store import AttentionOptions, Bounds, Store

Words = TypeVar("Words", vg.Array, NDArray[np.int32])


class Chunk(NamedTuple):
    """A sequence's part of a step. An idle row of recurrent states has one with no tokens."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    back: int = 0  # with no tokens, its logits are those of the step's token so many before the last so far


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
    counts, starts, backs = np.array([(len(each.tokens), each.start, each.back) for each in chunks]).T
    for row, each in zip(host.table, chunks, strict=False):
        row[: len(each.pages)] = each.pages
    ends, owners = counts.cumsum(), np.repeat(np.arange(len(chunks)), counts)
    positions = np.arange(total := ends[-1]) + (starts - ends + counts)[owners]
    places = np.arange(total) if size.is_ragged else owners
    host.ids[places], host.positions[places] = [token for each in chunks for token in each.tokens], positions
    host.slots[:] = -1
    host.slots[places] = host.table[owners, positions // page] * page + positions % page
    host.lasts[: len(ends)], host.lengths[: len(ends)] = places[np.maximum(ends - 1 - backs, 0)], starts + counts
    host.offsets[1 : len(ends)], host.offsets[len(ends) :] = ends[:-1], total
    return host.packed


def _as_rows(tokens: object) -> vg.Array:
    """From what broadcasts to `[1, heads, tokens, d]`, a view with the tokens first."""
    array = cast(vg.Array, tokens)
    return array[(None,) * (4 - array.ndim)].transpose(2, 1, 0, 3)


class PagedStore(Store):
    capacity = 1 << 29
    inputs: Mapping[vg.Device, StepInputs[vg.Array]]  # of the step in hand

    def __init__(
        self, devices: Sequence[vg.Device], pages: int, page_size: int, rows: int = 0, saved_rows: int = 0
    ) -> None:
        """A step's first chunk has the first of `rows` recurrent states, and so on. No step touches the saved ones.

        `devices` has that of each layer.
        """
        self.devices, self.pages, self.page_size, self.rows, self.saved_rows = (
            devices,
            pages,
            page_size,
            rows,
            saved_rows,
        )
        self.layers: dict[int, Pages] = {}
        self.states: dict[tuple[int, str], vg.Array] = {}
        self._copying = GraphCache[vg.Array, None]()  # by device

    @property
    def has_token_rows(self) -> bool:
        return not self.inputs[self.devices[0]].size.is_ragged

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
        pages, inputs = self.layers[layer], self.inputs[k.device]
        if self.has_token_rows:
            new = _as_rows(q), _as_rows(k), None if v is None else _as_rows(v)
            by_row = steps if steps.cos is None else steps._replace(cos=_as_rows(steps.cos), sin=_as_rows(steps.sin))
            given = {**options, "out": _as_rows(out)}
            if pages.attend_at_once(new, inputs.table, inputs.lengths, by_row, given) is not None:
                return
        pages.writing("a step", steps.on_keys(k), v, inputs.slots).run()
        self.attend_again(layer, steps.on_queries(q), out, options)

    def attend_again(self, layer: int, q: vg.Array, out: vg.Array, options: AttentionOptions) -> None:
        pages, inputs = self.layers[layer], self.inputs[q.device]
        require(q.device is pages.k.device, "it shares keys between layers that are on different devices")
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
        device = self.devices[layer]
        if (layer, name) not in self.states:
            self.states[layer, name] = vg.zeros((self.rows + self.saved_rows, *shape), np.float32, device=device)
        return self.states[layer, name][: self.inputs[device].size.rows]

    def bounds_for(self, layer: int, tokens: int) -> Bounds:
        inputs = self.inputs[self.devices[layer]]
        bounds = inputs.lengths if self.has_token_rows else inputs.offsets  # the kernels clamp a length
        bounds = bounds * 0 if self.is_rehearsal else bounds
        return {"lengths": bounds} if self.has_token_rows else {"offsets": bounds}

    def copy_states(self, source: int | None, target: int) -> None:
        """From one row to another. None gives a new sequence's zeros."""

        def copy(rows: vg.Array) -> None:
            for each in self.states_on(rows.device):
                each[rows[1]] = each[rows[0]]

        past_the_end = self.rows + self.saved_rows  # which reads as zeros
        for device in {each.device for each in self.states.values()}:
            if not (graph := self._copying.get(device)):
                graph = self._copying.add(device, device, vg.zeros((2, 1), vg.int32, device=device))
            graph.inputs.copy_from(np.array([[past_the_end if source is None else source], [target]], np.int32))
            graph.run(copy)

    def states_on(self, device: vg.Device) -> list[vg.Array]:
        return [each for each in self.states.values() if each.device is device]

    def pages_on(self, device: vg.Device) -> list[vg.Array]:
        """The arrays of keys and of values, once a step has run."""
        layers = (each for each in self.layers.values() if each.k.device is device)
        return [array for each in layers for array in (each.k, each.v)[: 1 if each.is_latent else 2]]
