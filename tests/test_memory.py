import numpy as np
import pytest
from views import assert_same

import vkgemm as vg
from vkgemm._runtime import heaps
from vkgemm._runtime.pool import size_class
from vkgemm._weights.formats import FORMATS
from vkgemm._weights.samples import random_weights

MIB = 1 << 20
# From SmolLM2, Qwen2.5, Llama 3 and gpt-oss.
LAYERS = [(192, 576), (576, 1536), (128, 896), (4096, 4096), (14336, 4096), (4096, 11008), (2880, 2880), (128256, 4096)]


def test_a_loop_takes_no_more_memory_after_its_first_turns():
    with vg.Device() as device:
        at_start = device.memory().reserved
        x, seen = vg.zeros(MIB, device=device), []
        for _ in range(20):
            x = x.astype(np.float32)
            seen.append(device.memory())
        assert set(seen) == {(4 * MIB, at_start + 8 * MIB, device.caps.max_memory)}


def test_memory_is_free_once_the_last_view_is_gone():
    with vg.Device() as device:
        view = vg.zeros(MIB, device=device)[:1]
        assert device.memory().in_use == 4 * MIB
        del view
        assert device.memory().in_use == 0


def test_idle_blocks_are_given_back_to_make_room():
    with vg.Device(limits={"max_memory": 16 * MIB}) as device:
        kept = vg.asarray(np.arange(5), device=device)
        for size in (*range(1000, 120_000, 1000), *range(MIB, 15 * MIB, MIB)):
            vg.zeros(size, np.uint8, device=device)
            assert device.memory().reserved <= 16 * MIB
        assert_same(kept, np.arange(5, dtype=np.int32))


def test_the_device_works_after_running_out_of_memory():
    with vg.Device(limits={"max_memory": 16 * MIB}) as device:
        with pytest.raises(vg.OutOfMemoryError, match="one allocation"):
            vg.empty(device.caps.max_array_size + 1, np.uint8, device=device)
        held = vg.empty(10 * MIB, np.uint8, device=device)
        with pytest.raises(MemoryError, match="10,485,760 of its 16,777,216 are in use"):
            vg.empty(9 * MIB, np.uint8, device=device)
        del held
        assert not vg.zeros(9 * MIB, np.uint8, device=device).numpy().any()


def test_close_frees_every_allocation_while_arrays_live():
    with vg.Device() as device:
        array = vg.zeros(MIB, device=device)
    assert not array.device._executor.context.heaps.allocations


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_real_layers_take_at_most_a_tenth_more_than_in_the_file(format):
    for n, k in LAYERS:
        if k % format.k_multiple == 0:
            assert size_class(format.device_bytes(n, k)) <= 1.1 * n * format.row_bytes(k), (n, k)


def test_weights_have_one_copy_on_the_device_even_after_use():
    w = random_weights("Q8_0", (576, 1536))
    with vg.Device() as device:
        array = vg.asarray(w, device=device)
        vg.linear(np.ones(1536), array)
        assert w.nbytes <= device.memory().in_use <= 1.1 * w.nbytes


def test_weights_go_to_the_large_heap_and_readback_to_cached_memory():
    small_window, write_combined = (heaps.DEVICE_LOCAL | heaps.MAPPABLE, 256 * MIB), (heaps.MAPPABLE, 32768 * MIB)
    video, cached = (heaps.DEVICE_LOCAL, 16384 * MIB), (heaps.MAPPABLE | heaps.CACHED, 32768 * MIB)
    types = [small_window, write_combined, video, cached]
    assert types[heaps.best_memory_type(types, 0b1111, for_host=False)] == video
    assert types[heaps.best_memory_type(types, 0b1111, for_host=True)] == cached
