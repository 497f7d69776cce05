"""Shares the device's free memory among a step's temporaries, the recurrent states and the pages."""

import torch
from transformers import PreTrainedModel

import vkgemm as vg
from vkgemm._backend import ceil_div, most_in_use, next_power_of_two, trim_pool
from vkgemm.torch._device.devices import device_at, index_of
from vkgemm.transformers._generation.paged_steps import GRAPH_BUDGET, PagedSteps
from vkgemm.transformers._loading.memory_budget import ceiling_of
from vkgemm.transformers._serving.prefixes import FIRST_PAGE
from vkgemm.transformers._serving.requests import Sizes
from vkgemm.transformers._serving.sampling import Sampler
from vkgemm.transformers._state.pages import Chunk, PagedStore

SHARES_OF_MEMORY = {"discrete": 0.9}  # of what is free. Other devices share theirs with the host
OTHER_SHARE = 0.25
SHARE_OF_STATES = 0.4  # of that, at most
SAVED_FOR_EACH = 3  # request in a step: where its prompt leaves others, where its turn ends, and its answer


def store_for(
    model: PreTrainedModel, recurs: bool, sizes: Sizes, tokens: int, requests: int, longest: int
) -> PagedStore:
    """For steps of so many tokens and requests. It may have rows for fewer requests."""
    device, page = device_at(index_of(model.device)), sizes.page_size
    share = sizes.share_of_memory or SHARES_OF_MEMORY.get(device.caps.kind, OTHER_SHARE)
    probe, rows, saved = PagedStore(device, 1, page, int(recurs)), 0, 0
    if recurs or not sizes.pages:
        try_step(PagedSteps(model, probe, tokens), tokens, 1)  # which joins weights, for a while in two copies
    state_bytes = [each.nbytes for each in probe.states.values()]
    if recurs:
        fitting = int(SHARE_OF_STATES * share * _free_bytes(model, device)) // sum(state_bytes)
        fitting = min(fitting, device.caps.max_array_size // max(state_bytes))
        requests = min(requests, next_power_of_two(2 * fitting // 3 + 1) // 2) or 1
        rows = next_power_of_two(requests)  # as a step is padded
        saved = max(min(fitting - rows, SAVED_FOR_EACH * rows), 0)
    pages = sizes.pages or requests * ceil_div(longest, page)
    if probe.layers and not sizes.pages:
        steps = PagedSteps(model, PagedStore(device, 1, page, rows), tokens)
        before = most_in_use(device, from_now=True) + rows * sum(state_bytes)
        try_step(steps, tokens, requests)
        working = 2 * GRAPH_BUDGET * (most_in_use(device) - before)  # a graph reuses a block only for its own size
        del steps
        free = _free_bytes(model, device)
        fitting = (int(share * (free - working)) - (rows + saved) * sum(state_bytes)) // probe.page_bytes()
        largest = max(max(each.k.nbytes, each.v.nbytes) for each in probe.layers.values())
        pages = min(pages, min(fitting, device.caps.max_array_size // (2 * largest)) - FIRST_PAGE)
        if pages < 1:
            raise torch.OutOfMemoryError(
                f"no room for a KV cache: {free:,} bytes are free, and steps of {tokens} tokens need "
                f"{working:,}. Use fewer tokens in a step, or a smaller format"
            )
    return PagedStore(device, pages + FIRST_PAGE, page, rows, saved)


def _free_bytes(model: PreTrainedModel, device: vg.Device) -> int:
    trim_pool(device)
    limit, ceiling = device.memory().limit, ceiling_of(model, model.device)
    return min(limit, ceiling or limit) - device.memory().in_use


def try_step(steps: PagedSteps, tokens: int, rows: int) -> None:
    """Runs a step on the page that no sequence gets. It spoils the first recurrent states."""
    count = tokens // rows
    chunk = Chunk([0] * count, 0, [0] * ceil_div(count, steps.store.page_size))
    Sampler().draw({}, *steps.trial([chunk] * rows))()
