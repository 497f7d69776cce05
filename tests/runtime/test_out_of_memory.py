"""Memory runs out at the limit that we set, or because the driver refuses, as it does when others share the GPU."""

import gc

import numpy as np
import pytest

import vkgemm as vg
from tests.support.driver_faults import failing, replaced
from vkgemm._runtime.binding import lib
from vkgemm._runtime.pool import SLAB_BYTES

MIB = 1 << 20
ROOM = 32 * MIB


@pytest.fixture(params=["limit", "driver"])
def tight(request):
    """A device with about ROOM bytes."""
    with vg.Device(limits={"max_memory": ROOM} if request.param == "limit" else None) as device:
        heaps = device._executor.context.heaps

        def granted():
            return sum(allocation.size for allocation in heaps.allocations if allocation.memories)

        def allocate(real, handle, info, *rest):
            is_refused = request.param == "driver" and granted() + info.allocationSize > ceiling
            return lib.VK_ERROR_OUT_OF_DEVICE_MEMORY if is_refused else real(handle, info, *rest)

        # These hold the slab that small results share, and leave no room in it for large ones.
        small = [vg.empty(min(SLAB_BYTES, device.caps.max_memory // 16) // 32, device=device) for _ in range(7)]
        ceiling = granted() + ROOM
        with replaced("vkAllocateMemory", allocate):
            yield small[0].device
    assert not device._validation_messages


@pytest.fixture(autouse=True)
def no_automatic_collection():
    """A collection that happened to come in time would hide memory that a reference cycle holds."""
    gc.disable()
    yield
    gc.enable()


def runs_out(size):
    # Not a generator: on Python 3.12.3, one that swallows an error leaves the traceback's arrays in a cycle.
    return pytest.raises(vg.OutOfMemoryError, match=rf"{size:,} more bytes: [\d,]+ of its [\d,]+ are in use")


def drop_in_a_cycle(*objects):
    cycle = [*objects]
    cycle.append(cycle)


def floats(mib, device, value=0):
    return vg.asarray(np.full(int(mib * MIB) // 4, value, np.float32), device=device)


def test_the_pool_is_emptied_before_giving_up_and_queued_work_survives(tight):
    freed_with_work_queued = vg.add(floats(2.5, tight, 1), 1)[:4].astype(np.float32)
    before = tight.memory().reserved
    large = floats(28, tight, 5)
    assert tight.memory().reserved < before + large.nbytes
    assert (freed_with_work_queued.numpy() == 2).all()
    assert (large.numpy() == 5).all()


@pytest.mark.parametrize(
    "action",
    [
        lambda x: vg.empty(x.shape, device=x.device),
        lambda x: vg.zeros(x.shape, device=x.device),
        lambda x: floats(20, x.device),
        lambda x: vg.add(x, 1),
        lambda x: x[::-1].numpy(),
        lambda x: x.copy_from(x[::-1]),
    ],
    ids=["empty", "zeros", "upload", "result", "readback", "scratch"],
)
def test_the_error_gives_the_sizes_and_nothing_is_lost_or_leaked(tight, action):
    x = floats(20, tight, 3)
    in_use = tight.memory().in_use
    with runs_out(20 * MIB):
        action(x)
    assert tight.memory().in_use == in_use
    assert (vg.add(x[-8:], 1).numpy() == 4).all()
    del x
    assert tight.memory().in_use == in_use - 20 * MIB
    assert (floats(24, tight, 7).numpy() == 7).all()


def graph_with_a_temporary(device):
    with device.capture() as graph:
        vg.zeros(5 * MIB, device=device)
    return graph


@pytest.mark.parametrize("owner", [lambda device: floats(20, device), graph_with_a_temporary], ids=["array", "graph"])
def test_memory_that_only_a_dead_cycle_holds_is_reclaimed(tight, owner):
    drop_in_a_cycle(owner(tight))
    assert tight.memory().in_use >= 20 * MIB
    assert (floats(24, tight, 7).numpy() == 7).all()


def test_a_small_block_is_reclaimed_from_a_slab_that_is_still_in_use(tight):
    arrays = []
    with pytest.raises(vg.OutOfMemoryError):
        arrays.extend(vg.empty(MIB // 16, device=tight) for _ in range(1000))
    drop_in_a_cycle(arrays.pop())
    assert (floats(1 / 4, tight, 7).numpy() == 7).all()


def test_a_capture_empties_the_pool_but_keeps_its_own_memory(tight):
    x = floats(8, tight, 1)
    with tight.capture() as graph:
        y = vg.add(vg.add(x, 1), 1)
        with runs_out(20 * MIB):
            vg.zeros(5 * MIB, device=tight)
        vg.add(y, 1, out=y)
    floats(3, tight, np.nan)
    graph.replay()
    assert (y.numpy() == 4).all()


def test_a_capture_that_runs_out_returns_its_memory(tight):
    x = floats(12, tight, 1)
    in_use, graph = tight.memory().in_use, tight.capture()
    with runs_out(12 * MIB), graph:
        vg.add(vg.add(x, 1), 1)
    with pytest.raises(vg.VkgemmError, match="ended in an error"):
        graph.replay()
    assert tight.memory().in_use == in_use
    assert (vg.add(x, 1).numpy() == 2).all()


def test_a_device_that_cannot_get_its_first_memory_is_destroyed():
    destroyed = []
    with (
        replaced("vkDestroyDevice", lambda real, *arguments: destroyed.append(real(*arguments))),
        failing("vkAllocateMemory", "VK_ERROR_OUT_OF_DEVICE_MEMORY"),
        pytest.raises(vg.OutOfMemoryError, match="bytes"),
    ):
        vg.Device()
    assert destroyed
