"""Shares each device's free memory among a step's temporaries, the recurrent states and the pages."""

import torch
from transformers import PreTrainedModel

from vkgemm._backend import ceil_div, most_in_use, next_power_of_two, trim_pool
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.transformers._generation.paged_steps import GRAPH_BUDGET, PagedSteps
from vkgemm.transformers._generation.parts import is_multimodal
from vkgemm.transformers._generation.runner import Runner
from vkgemm.transformers._loading.memory_budget import ceiling_of
from vkgemm.transformers._serving.prefixes import FIRST_PAGE
from vkgemm.transformers._serving.requests import Sizes
from vkgemm.transformers._serving.sampling import Sampler
from vkgemm.transformers._state.pages import Chunk, PagedStore

SHARES_OF_MEMORY = {"discrete": 0.9}  # of what is free. Other devices share theirs with the host
OTHER_SHARE = 0.25
SHARE_BESIDE_IMAGES = 0.6  # of that. A prompt with images needs the rest, for its tower and a cache of its own
SHARE_OF_STATES = 0.4  # of that, at most
SAVED_FOR_EACH = 3  # request in a step: where its prompt leaves others, where its turn ends, and its answer


def store_for(
    model: PreTrainedModel, runner: Runner, sizes: Sizes, tokens: int, requests: int, longest: int, models: int
) -> PagedStore:
    """For steps of so many tokens and requests, of so many such models. It may have rows for fewer requests."""
    by_layer, page = [device_at(index_of(each)) for each in runner.layer_devices], sizes.page_size
    probe, rows, saved = PagedStore(by_layer, 1, page, int(runner.recurs)), 0, 0
    if runner.recurs or not sizes.pages:
        try_step(PagedSteps(model, probe, tokens), tokens, 1)  # which joins weights, for a while in two copies
    rooms = [_Room(model, place, probe, sizes.share_of_memory) for place in runner.devices]
    if runner.recurs:
        fitting = min(each.fitting_states() for each in rooms if each.row_bytes)
        requests = min(requests, next_power_of_two(2 * fitting // 3 + 1) // 2) or 1
        rows = next_power_of_two(requests)  # as a step is padded
        saved = max(min(fitting - rows, SAVED_FOR_EACH * rows), 0)
    pages = sizes.pages or requests * ceil_div(longest, page)
    if probe.layers and not sizes.pages:
        before = [most_in_use(each.device, from_now=True) + rows * sum(each.row_bytes) for each in rooms]
        try_step(PagedSteps(model, PagedStore(by_layer, 1, page, rows), tokens), tokens, requests)
        for room, held in zip(rooms, before, strict=True):
            # A graph reuses a block only for its own size.
            working = 2 * models * GRAPH_BUDGET * (most_in_use(room.device) - held)
            pages = min(pages, room.fitting_pages(working, rows + saved)) if room.page_bytes else pages
            if pages < 1:
                raise torch.OutOfMemoryError(
                    f"no room for a KV cache: {room.free_bytes():,} bytes are free, and steps of {tokens} tokens need "
                    f"{working:,}. Use fewer tokens in a step, or a smaller format"
                )
    return PagedStore(by_layer, pages + FIRST_PAGE, page, rows, saved)


class _Room:
    """What one device can hold. The probe has one page and one row of states."""

    def __init__(self, model: PreTrainedModel, place: torch.device, probe: PagedStore, share: float | None) -> None:
        self.device, self._ceiling = device_at(index_of(place)), ceiling_of(model, place)
        usual = SHARES_OF_MEMORY.get(self.device.caps.kind, OTHER_SHARE)
        self._share = share or usual * (SHARE_BESIDE_IMAGES if is_multimodal(model.config) else 1)
        self.row_bytes = [each.nbytes for each in probe.states_on(self.device)]
        self.page_bytes = [each.nbytes for each in probe.pages_on(self.device)]

    def free_bytes(self) -> int:
        trim_pool(self.device)
        memory = self.device.memory()
        return min(memory.limit, self._ceiling or memory.limit) - memory.in_use

    def fitting_states(self) -> int:
        fitting = int(SHARE_OF_STATES * self._share * self.free_bytes()) // sum(self.row_bytes)
        return min(fitting, self.device.caps.max_array_size // max(self.row_bytes))

    def fitting_pages(self, working: int, rows: int) -> int:
        room = int(self._share * (self.free_bytes() - working)) - rows * sum(self.row_bytes)
        most = self.device.caps.max_array_size // (2 * max(self.page_bytes))
        return min(room // sum(self.page_bytes), most) - FIRST_PAGE


def try_step(steps: PagedSteps, tokens: int, rows: int) -> None:
    """Runs a step on the page that no sequence gets. It spoils the first recurrent states."""
    count = tokens // rows
    chunk = Chunk([0] * count, 0, [0] * ceil_div(count, steps.store.page_size))
    Sampler().draw({}, *steps.trial([chunk] * rows))()
