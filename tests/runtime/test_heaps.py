"""Where arrays go on devices with several heaps. The driver's one real heap plays them all."""

import warnings

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._runtime import probe
from vkgemm._runtime.memory_types import CACHED, DEVICE_LOCAL, MAPPABLE, MemoryType, for_arrays, for_transfers

MIB = 1 << 20


def test_weights_go_to_the_large_heap_and_readback_to_cached_memory():
    window, combined = MemoryType(0, DEVICE_LOCAL | MAPPABLE, 2, 256 * MIB), MemoryType(1, MAPPABLE, 1, 32768 * MIB)
    video, cached = MemoryType(2, DEVICE_LOCAL, 0, 16384 * MIB), MemoryType(3, MAPPABLE | CACHED, 1, 32768 * MIB)
    types = [window, combined, video, cached]
    assert for_arrays(types, "discrete") == [video, window]
    assert for_arrays(types, "discrete", is_spill=True) == [combined]
    assert for_transfers(types) == [cached]


@pytest.fixture
def open_with(monkeypatch):
    real_types, real_start = probe.memory_types, probe.PhysicalDevice.__init__

    def open_device(kind, local_mib, host_mib, **options):
        def types(handle):
            (real,) = for_transfers(real_types(handle))
            local, host = (DEVICE_LOCAL, 0, local_mib * MIB), (MAPPABLE | CACHED, 1, host_mib * MIB)
            return [MemoryType(real.number, *local), MemoryType(real.number, *host)]

        def start(physical, *arguments):
            real_start(physical, *arguments)
            physical.kind = kind

        monkeypatch.setattr(probe, "memory_types", types)
        monkeypatch.setattr(probe.PhysicalDevice, "__init__", start)
        return vg.Device(**options)

    return open_device


def fill(device, count):
    return [vg.asarray(np.full(2 * MIB, i, np.float32), device=device) for i in range(count)]  # 8 MiB each


def test_an_apu_uses_the_hosts_heap_beside_its_small_local_one(open_with):
    with open_with("integrated", 32, 512) as device, warnings.catch_warnings():
        warnings.simplefilter("error")
        arrays = fill(device, 12)
        assert device.memory().limit == 544 * MIB
        assert [array._buffer.block.allocation.heap for array in arrays[::11]] == [0, 1]
        assert (vg.add(arrays[1], arrays[11]).numpy() == 12).all()


def test_a_full_card_spills_to_the_host_with_one_warning_and_only_so_far(open_with):
    with open_with("discrete", 64, 1024) as device:
        with pytest.warns(RuntimeWarning, match="is full, so further arrays go to the host's memory") as caught:
            arrays = fill(device, 10)
        assert len(caught) == 1
        assert [array._buffer.block.allocation.is_spill for array in arrays[::9]] == [False, True]
        assert (vg.add(arrays[1], arrays[9], out=arrays[9]).numpy() == 10).all()
        with pytest.raises(vg.OutOfMemoryError, match="no room"):
            fill(device, 4)


def test_a_limit_that_the_user_set_is_never_passed(open_with):
    with open_with("discrete", 64, 1024, limits={"max_memory": 40 * MIB}) as device, pytest.raises(vg.OutOfMemoryError):
        fill(device, 6)
