"""Runs the model on one step of many sequences, whose keys and values are on pages."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import vkgemm as vg
from vkgemm._ops.pages import Pages
from vkgemm._plan.plan import ceil_div, next_power_of_two
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.transformers._state.slots import Store

LEAST_WIDTH = 4  # of a block table; it then grows fourfold, so that few graphs serve all lengths
FITTED_BUDGET = 3  # the graphs fitted to a size hold the temporaries of so many of the largest step
GRAPH_BUDGET = FITTED_BUDGET + 3  # with the general ones
PATIENCE = 128  # steps of one size before it gets a graph of its own, which costs the host as long as some 40 take


class Chunk(NamedTuple):
    """A sequence's part of a step."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]


def drawn_in_row(row: int) -> int:
    """It stands in a chunk for a token of the last step, which only the device has yet."""
    return -1 - row


class _Size(NamedTuple):
    tokens: int
    rows: int
    width: int
    is_ragged: bool


class _Inputs:
    """In one array, for one upload."""

    def __init__(self, size: _Size, packed: Any) -> None:
        ends = np.cumsum([size.tokens] * 3 + [size.rows] * 2 + [size.rows + 1, size.rows * size.width])
        parts = [packed[first:end] for first, end in zip([0, *ends], ends, strict=False)]
        self.ids, self.positions, self.slots, self.lasts, self.lengths, self.offsets, table = parts
        self.table, self.packed, self.is_ragged = table.reshape(size.rows, size.width), packed, size.is_ragged

    @staticmethod
    def words(size: _Size) -> int:
        return 3 * size.tokens + (3 + size.width) * size.rows + 1


class PagedStore(Store):
    capacity = 1 << 29
    inputs: _Inputs  # of the step in hand

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.layers: dict[int, Pages] = {}

    def attend(self, index: int, format: str, q: Any, k: Any, v: Any, out: Any, **options: Any) -> None:
        if index not in self.layers:
            self.layers[index] = Pages(k.device, (self.pages, k.shape[1], self.page_size, k.shape[3]), format, format)
        pages, inputs = self.layers[index], self.inputs
        pages.writing("a step", k, v, inputs.slots).run()
        if inputs.is_ragged:
            options["q_offsets"] = inputs.offsets
        else:  # one token each, which needs no schedule
            q, out = (each.transpose(2, 1, 0, 3) for each in (q, out))
        tables = {"block_table": inputs.table, "kv_lengths": inputs.lengths}
        vg.attention(q, pages.k, pages.v, causal=True, out=out, **tables, **options)


class _Graph:
    def __init__(self, size: _Size, device: vg.Device) -> None:
        self.size, self.inputs = size, _Inputs(size, vg.zeros(_Inputs.words(size), vg.int32, device=device))
        self.has_run = False
        self.replay: Any = None
        self.logits: Any = None


class PagedSteps:
    def __init__(self, model: Any, pages: int, page_size: int, most_tokens: int) -> None:
        self.store, self._model, self._most_tokens = PagedStore(pages, page_size), model, most_tokens
        self.device = as_array(torch.empty(1, device=model.device)).device
        self.drawn = vg.zeros(next_power_of_two(most_tokens), vg.int32, device=self.device)  # by each row
        self._fitted: dict[_Size, _Graph] = {}  # the last used is last
        self._general: dict[int, _Graph] = {}  # by tokens
        self._waits = Counter[_Size]()

    def record_general_graphs(self, most_rows: int, most_width: int) -> None:
        """One for each number of tokens, with room for any rows and lengths, so that a new size holds up no one."""
        counts = padded_counts(self._most_tokens)
        sizes = [_Size(tokens, min(tokens, next_power_of_two(most_rows)), most_width, True) for tokens in counts]
        graphs = [_Graph(size, self.device) for size in sizes]
        for graph in graphs * 2:  # all compile side by side before the first is captured
            self._run(graph, [Chunk([0], 0, [0])])
        self._general = {each.size.tokens: each for each in graphs}

    def logits_of(self, chunks: Sequence[Chunk]) -> tuple[vg.Array, vg.Array]:
        """After each one's last token, and its length. Further rows are padding. The next step overwrites both."""
        size = self._size_of(chunks)
        return self._run(self._general_graph(size, chunks) or self._fitted_graph(size), chunks)

    def _general_graph(self, size: _Size, chunks: Sequence[Chunk]) -> _Graph | None:
        """None if it is time for a fitted one."""
        fitted, general = self._fitted.get(size), self._general.get(size.tokens)
        if not general or (fitted and fitted.replay):
            return None
        self._waits[size] += 1
        is_early = self._waits[size] <= PATIENCE or (fitted and self.device.compiling)  # a capture would wait
        has_room = len(chunks) <= general.size.rows and all(len(each.pages) <= general.size.width for each in chunks)
        return general if is_early and has_room else None

    def _fitted_graph(self, size: _Size) -> _Graph:
        graph = self._fitted.pop(size, None) or _Graph(size, self.device)
        room = FITTED_BUDGET * self._most_tokens - size.tokens
        while self._fitted and sum(each.tokens for each in self._fitted) > room:
            oldest = next(iter(self._fitted))
            del self._fitted[oldest], self._waits[oldest]
        self._fitted[size] = graph
        return graph

    def _run(self, graph: _Graph, chunks: Sequence[Chunk]) -> tuple[vg.Array, vg.Array]:
        graph.inputs.packed.copy_from(self._packed(graph.size, chunks))
        if not graph.has_run:  # a capture could not make pages or join weights
            graph.has_run = True
            return self._forward(graph.inputs), graph.inputs.lengths
        if not graph.replay:
            with self.device.capture() as captured:
                graph.logits = self._forward(graph.inputs)
            graph.replay = captured.replay
        graph.replay()
        return graph.logits, graph.inputs.lengths

    def _size_of(self, chunks: Sequence[Chunk]) -> _Size:
        tokens, width = sum(len(each.tokens) for each in chunks), max(len(each.pages) for each in chunks)
        padded, is_ragged = next_power_of_two(tokens), tokens > len(chunks)
        rows = min(_power_of_four(len(chunks)), padded) if is_ragged else padded
        return _Size(padded, rows, _power_of_four(max(width, LEAST_WIDTH)), is_ragged)

    def _packed(self, size: _Size, chunks: Sequence[Chunk]) -> Any:
        host, page = _Inputs(size, np.zeros(_Inputs.words(size), np.int32)), self.store.page_size
        counts, starts = np.array([(len(each.tokens), each.start) for each in chunks]).T
        for row, each in zip(host.table, chunks, strict=False):
            row[: len(each.pages)] = each.pages
        ends, owners = counts.cumsum(), np.repeat(np.arange(len(chunks)), counts)
        positions = np.arange(total := ends[-1]) + (starts - ends + counts)[owners]
        host.ids[:total], host.positions[:total] = [token for each in chunks for token in each.tokens], positions
        host.slots[:total], host.slots[total:] = host.table[owners, positions // page] * page + positions % page, -1
        host.lasts[: len(ends)], host.lengths[: len(ends)] = ends - 1, starts + counts
        host.offsets[1 : len(ends)], host.offsets[len(ends) :] = ends[:-1], total
        return host.packed

    def _forward(self, inputs: _Inputs) -> vg.Array:
        self.store.inputs = inputs
        carried = self.drawn[vg.maximum(-1 - inputs.ids, 0)]
        known = vg.where(inputs.ids < 0, vg.maximum(carried, 0), inputs.ids)  # a row with NaN drew -1
        ids, positions, lasts = (as_tensor(each.astype(vg.int64)) for each in (known, inputs.positions, inputs.lasts))
        with torch.no_grad():
            given = {"input_ids": ids[None], "position_ids": positions[None], "cache": self.store}
            if self._model._supports_logits_to_keep():
                return as_array(self._model(**given, logits_to_keep=lasts).logits[0])
            return as_array(self._model(**given).logits[0, lasts])

    def page_bytes(self) -> int:
        """Over all layers, once a step has run."""
        return ceil_div(sum(each.k.nbytes + each.v.nbytes for each in self.store.layers.values()), self.store.pages)


def padded_counts(most: int) -> list[int]:
    return [1 << power for power in range(next_power_of_two(most).bit_length())]


def _power_of_four(least: int) -> int:
    return 1 << 2 * ceil_div((least - 1).bit_length(), 2)
