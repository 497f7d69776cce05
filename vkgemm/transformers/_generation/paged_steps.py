"""Runs the model on one step of many sequences, whose state is in a `PagedStore`."""

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

import vkgemm as vg
from vkgemm._backend import CachedGraph, GraphCache, ceil_div, next_power_of_two
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.torch._device.errors import with_torch_errors
from vkgemm.torch._device.faults import flag_of
from vkgemm.torch._device.tensors import as_array, as_tensor
from vkgemm.transformers._generation.forward import Forward, forward_of
from vkgemm.transformers._generation.snapshot import Snapshot
from vkgemm.transformers._state.pages import Chunk, PagedStore, StepInputs, StepSize, packed

LEAST_WIDTH = 4  # of a block table; it then grows fourfold, so that few graphs serve all lengths
FITTED_BUDGET = 3  # the graphs fitted to a size hold the temporaries of so many of the largest step
GRAPH_BUDGET = FITTED_BUDGET + 3  # with the general ones
PATIENCE = 128  # steps of one size before it gets a graph of its own, which costs the host as long as some 40 take

_Inputs = dict[vg.Device, StepInputs[vg.Array]]
_Outputs = tuple[vg.Array, Tensor]  # the logits, and the last hidden states
_Graph = CachedGraph[_Inputs, _Outputs]


def drawn_in_row(row: int) -> int:
    """What stands in a chunk for a token of the last step, which only the device has yet."""
    return -1 - row


class PagedSteps:
    hidden: Tensor  # the last step's last hidden states, `[1, tokens, width]`

    def __init__(self, model: PreTrainedModel, store: PagedStore, most_tokens: int) -> None:
        self.store, self._model, self.most_tokens = store, model, most_tokens
        self.device = device_at(index_of(model.device))  # which has the tokens and the logits
        self._others = [each for each in devices_of(model) if each is not self.device]
        self.drawn = vg.zeros(max(next_power_of_two(most_tokens), store.rows), vg.int32, device=self.device)  # by row
        self._fitted = GraphCache[_Inputs, _Outputs](FITTED_BUDGET * most_tokens)  # by size
        self._general = GraphCache[_Inputs, _Outputs]()  # by tokens
        self._waits = Counter[StepSize]()
        self._forward = cast(Forward, forward_of(model))
        self.may_have_changed = True  # the model. To compare it takes the host longer than the rest of a step
        self._start_anew()

    def _start_anew(self) -> None:
        """The graphs hold the head too, so they depend on the whole model."""
        self._fitted.clear()
        self._general.clear()
        self._folds = self._forward.runner().folds
        self._snapshot = Snapshot(self._model, is_called=True)

    def add_general_graphs(self, most_rows: int, most_width: int) -> list[Callable[[], object]]:
        """One for each number of tokens, with room for any rows and lengths, so that a new size holds up no one.

        It gives a trial run of each. The second run of a graph captures it.
        """
        counts = padded_counts(self.most_tokens)
        rows = next_power_of_two(most_rows)
        sizes = [StepSize(tokens, self.store.rows or min(tokens, rows), most_width, True) for tokens in counts]
        graphs = [self._add(self._general, size.tokens, size) for size in sizes]
        return [partial(self._run, graph, [Chunk([0], 0, [0])]) for graph in graphs]

    @with_torch_errors
    def logits_of(self, chunks: Sequence[Chunk]) -> tuple[vg.Array, vg.Array]:
        """The logits after each chunk's last token, and each one's length.

        Further rows are padding. The next step overwrites both.
        """
        if self.may_have_changed:
            if not self._snapshot.is_current(self._model):
                self._start_anew()
            self._folds.refresh()
            self.may_have_changed = False
        size = self._size_of(chunks)
        return self._run(self._general_graph(size, chunks) or self._fitted_graph(size), chunks)

    def trial(self, chunks: Sequence[Chunk]) -> tuple[vg.Array, vg.Array]:
        """The same in a fitted graph at once, for a step whose results are of no use."""
        return self._run(self._fitted_graph(self._size_of(chunks)), chunks)

    def _general_graph(self, size: StepSize, chunks: Sequence[Chunk]) -> _Graph | None:
        """None if it is time for a fitted one."""
        fitted, general = self._fitted.get(size), self._general.get(size.tokens)
        if not general or (fitted and fitted.is_captured):
            self._waits.pop(size, None)  # so that a size whose graph is dropped waits again
            return None
        self._waits[size] += 1
        is_early = self._waits[size] <= PATIENCE or (fitted and self.device.compiling)  # a capture would wait
        room = general.inputs[self.device].size
        return (
            general
            if is_early and len(chunks) <= room.rows and max(len(each.pages) for each in chunks) <= room.width
            else None
        )

    def _fitted_graph(self, size: StepSize) -> _Graph:
        return self._fitted.get(size) or self._add(self._fitted, size, size)

    def _add(self, graphs: GraphCache[_Inputs, _Outputs], key: Hashable, size: StepSize) -> _Graph:
        devices = self.device, *self._others
        inputs = {each: StepInputs(size, vg.zeros(size.words, vg.int32, device=each)) for each in devices}
        return graphs.add(key, self.device, inputs, size.tokens, self._others)

    def _run(self, graph: _Graph, chunks: Sequence[Chunk]) -> tuple[vg.Array, vg.Array]:
        inputs = graph.inputs[self.device]
        words = packed(inputs.size, chunks, self.store.page_size)
        for each in graph.inputs.values():
            each.packed.copy_from(words)
        if self._snapshot.obstacle:  # its Python must run at each step
            logits, self.hidden = self._logits(graph.inputs)
        else:
            with flag_of(self.device):
                logits, self.hidden = graph.run(self._logits)
        return logits, inputs.lengths

    def _size_of(self, chunks: Sequence[Chunk]) -> StepSize:
        tokens, width = sum(len(each.tokens) for each in chunks), max(len(each.pages) for each in chunks)
        width, rows = _power_of_four(max(width, LEAST_WIDTH)), next_power_of_two(len(chunks))
        if all(len(each.tokens) < 2 for each in chunks):
            return StepSize(rows, rows, width, False)
        padded = next_power_of_two(tokens)
        return StepSize(padded, min(_power_of_four(len(chunks)), self.store.rows or padded), width, True)

    @torch.no_grad()
    def _logits(self, on_each: _Inputs) -> _Outputs:
        self.store.inputs, inputs = on_each, on_each[self.device]
        carried = self.drawn[vg.maximum(-1 - inputs.ids, 0)]
        known = vg.where(inputs.ids < 0, vg.maximum(carried, 0), inputs.ids)  # a row with NaN drew -1
        ids, positions, lasts = (as_tensor(each.astype(vg.int64)) for each in (known, inputs.positions, inputs.lasts))
        given = {"input_ids": ids[None], "position_ids": positions[None], "cache": self.store}
        hidden: list[Tensor] = []
        with self._forward.keeping_hidden(hidden):
            if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
                return as_array(self._model(**given, logits_to_keep=lasts).logits[0]), hidden[0]
            return as_array(self._model(**given).logits[0, lasts]), hidden[0]


def devices_of(model: PreTrainedModel) -> list[vg.Device]:
    places = dict.fromkeys(each.device for each in model.parameters() if each.device.type == model.device.type)
    return [device_at(index_of(each)) for each in places]


def padded_counts(most: int) -> list[int]:
    return [1 << power for power in range(next_power_of_two(most).bit_length())]


def _power_of_four(least: int) -> int:
    return 1 << 2 * ceil_div((least - 1).bit_length(), 2)
