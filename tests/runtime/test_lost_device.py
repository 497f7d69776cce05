import numpy as np
import pytest

import vkgemm as vg
from tests.support.driver_faults import failing
from vkgemm._runtime import staging, stream

LOST = "VK_ERROR_DEVICE_LOST"


def profile(x, graph):
    with x.device.profile():
        graph.replay()


def capture(x, graph):
    with x.device.capture():
        vg.add(x, 1)


# Each both submits and waits.
BLOCKING = {
    "synchronize": lambda x, graph: x.device.synchronize(),
    "readback": lambda x, graph: x.numpy(),
    "replays": lambda x, graph: [graph.replay() for _ in range(2 * stream.MOST_IN_FLIGHT)],
    "upload": lambda x, graph: vg.asarray(np.zeros(staging.SEGMENT_BYTES * 6, np.uint8), device=x.device),
    "host call": lambda x, graph: vg.add(np.ones(4), x),
    "profile": profile,
}
OTHERS = [
    capture,
    lambda x, graph: vg.add(x, 1),
    lambda x, graph: vg.rms_norm(x, x),  # not yet compiled
    lambda x, graph: vg.empty(1, device=x.device),
    lambda x, graph: vg.KVCache(1, 1, 8, 32, device=x.device),
    lambda x, graph: vg.tune(vg.linear, x, x[None]),
    lambda x, graph: x.device.memory(),
]


def with_work_recorded(device):
    x = vg.asarray(np.ones(4), device=device)
    with device.capture() as graph:
        vg.add(x, 1, out=x)
    return x, graph


@pytest.mark.parametrize("call", ["vkQueueSubmit", "vkWaitSemaphores"])
@pytest.mark.parametrize("action", BLOCKING.values(), ids=BLOCKING)
def test_every_call_from_then_on_raises_and_the_device_closes(call, action):
    with vg.Device() as device:
        x, graph = with_work_recorded(device)
        with failing(call, LOST), pytest.raises(vg.DeviceLostError, match="open a new Device"):
            action(x, graph)
        for later in (*BLOCKING.values(), *OTHERS):
            with pytest.raises(vg.DeviceLostError, match="open a new Device"):
                later(x, graph)
    assert not device._executor.context.heaps.allocations
    assert not device._validation_messages


@pytest.mark.parametrize("call", ["vkEndCommandBuffer", "vkQueueSubmit"])
def test_dropped_work_loses_the_device_rather_than_giving_stale_results(call):
    with vg.Device() as device:
        x, _ = with_work_recorded(device)
        with failing(call, "VK_ERROR_OUT_OF_HOST_MEMORY"), pytest.raises(vg.DeviceLostError, match="HOST_MEMORY"):
            device.synchronize()
        with pytest.raises(vg.DeviceLostError):
            x.numpy()


@pytest.mark.filterwarnings("ignore:vkgemm found no GPU")
def test_other_devices_work_and_the_default_is_opened_again(device, monkeypatch):
    with vg.Device() as lost:
        monkeypatch.setattr("vkgemm._engine.device._default", lost)
        x = vg.zeros(4)
        with failing("vkQueueSubmit", LOST), pytest.raises(vg.DeviceLostError):
            x.numpy()
        with vg.default_device() as new:
            assert new is not lost
            for working in (new, device):
                assert (vg.add(vg.zeros(4, device=working), 1).numpy() == 1).all()
