import ml_dtypes
import numpy as np
import pytest

import vkgemm as vg
from tests.support.views import assert_same
from vkgemm._engine.services import trim_pool
from vkgemm._runtime.blocks import size_class
from vkgemm._runtime.pool import SLAB_BYTES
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
        ((in_use, reserved, limit),) = set(seen)
        assert (in_use, reserved <= at_start + 8 * MIB, limit) == (4 * MIB, True, device.caps.max_memory)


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


def test_small_arrays_are_moved_to_make_room_for_a_large_one():
    with vg.Device(limits={"max_memory": 256 * MIB}) as device:
        arrays = [vg.empty(16384, np.int32, device=device) for _ in range(3800)]
        kept = [array.copy_from(np.arange(16384) + i)[5:] for i, array in enumerate(arrays[::64])]
        del arrays
        assert not vg.zeros(64 * MIB, np.uint8, device=device).numpy().any()
        for i, array in enumerate(kept):
            assert_same(array, np.arange(5, 16384, dtype=np.int32) + i)


def test_a_growing_loop_that_keeps_small_results_reserves_under_twice_its_peak():
    with vg.Device() as device:
        kept, peak = [], 0
        for step in range(1, 257):
            work = vg.zeros(step * 32 << 10, device=device)
            kept.append(vg.add(work[:4], step))
            peak = max(peak, device.memory().in_use)
            del work
            assert device.memory().reserved < 2 * peak + SLAB_BYTES
        assert [array.numpy()[0] for array in kept] == list(range(1, 257))


def test_a_loop_whose_phases_need_different_sizes_stops_calling_the_driver():
    with vg.Device(limits={"max_memory": 128 * MIB}) as device:
        kept, held = vg.empty(30 * MIB, np.uint8, device=device), []
        for _ in range(6):
            for count, size in ((8, 3 * MIB), (2, 12 * MIB)):  # as a forward pass and a backward one
                arrays = [vg.empty(size, np.uint8, device=device) for _ in range(count)]
                held.append(set(device._executor.context.heaps.allocations))
                del arrays
        assert all(each == held[-1] for each in held[4:])
        trim_pool(device)
        assert device.memory().reserved < kept.nbytes + SLAB_BYTES


def test_a_graph_keeps_its_arrays_in_place_and_the_error_says_so():
    with vg.Device(limits={"max_memory": 16 * MIB}) as device:
        kept = [vg.zeros(16384, device=device) for _ in range(240)][::16]
        with device.capture() as graph:
            for array in kept:
                vg.add(array, 1, out=array)
        with pytest.raises(vg.OutOfMemoryError, match=r"Graphs hold 983,040 of those in place.* gaps between arrays"):
            vg.empty(4 * MIB, np.uint8, device=device)
        graph.replay()
        del graph
        vg.zeros(8 * MIB, np.uint8, device=device)
        assert all((array.numpy() == 1).all() for array in kept)


def test_moved_weights_keep_what_was_derived_from_them():
    x, w = np.ones((40, 64), np.float32), np.arange(64 * 64).reshape(64, 64).astype(ml_dtypes.bfloat16)
    with vg.Device(limits={"max_memory": 16 * MIB}) as device:
        weights = vg.asarray(w, device=device)
        before = vg.linear(x, weights)
        kept = [vg.zeros(16384, device=device) for _ in range(200)][16::8]
        place = weights._buffer.block.address
        vg.zeros(12 * MIB, np.uint8, device=device)
        assert (weights._buffer.block.address != place, len(kept)) == (True, 23)
        assert_same(vg.linear(x, weights.copy_from(2 * w)), 2 * before)


@pytest.mark.parametrize("seed", range(4))
def test_arrays_keep_their_contents_through_random_use_of_a_small_pool(seed):
    rng, live = np.random.default_rng(seed), {}
    with vg.Device(limits={"max_memory": 8 * MIB}) as device:
        for turn in range(400):
            while sum(array.nbytes for array in live.values()) > 3 * MIB or (live and rng.random() < 0.4):
                value = int(rng.choice(list(live)))
                assert (live.pop(value).numpy() == value).all()
            live[turn] = vg.add(vg.zeros(int(2 ** rng.uniform(4, 17.5)), np.int32, device=device), turn)
