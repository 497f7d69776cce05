"""Ctrl-C ends any wait, and costs none of the work that was asked for before it."""

import signal
import threading

import numpy as np
import pytest
from driver_faults import replaced
from test_lost_device import BLOCKING, with_work_recorded

import vkgemm as vg
from vkgemm._runtime.binding import lib

LONGEST_SLEEP_NS = 200_000_000


@pytest.fixture
def sigint():
    """A runner that was started in the background ignores the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("sigint")
@pytest.mark.parametrize("action", BLOCKING.values(), ids=BLOCKING)
def test_ctrl_c_ends_a_wait_that_would_never_end(action):
    ctrl_c = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])

    def wait_in_vain(real, handle, info, timeout_ns):
        assert timeout_ns <= LONGEST_SLEEP_NS  # Python sees no signal until the driver returns
        if ctrl_c.ident is None:
            ctrl_c.start()
        info.pValues[0] += 1000
        return real(handle, info, timeout_ns)

    with vg.Device() as device:
        x, graph = with_work_recorded(device)
        queued = vg.add(x, 1)
        with replaced("vkWaitSemaphores", wait_in_vain), pytest.raises(KeyboardInterrupt):
            action(x, graph)
        assert (queued.numpy() == 2).all()
        x.copy_from(np.full(4, 7))
        graph.replay()
        assert (x.numpy() == 8).all()
    assert not device._validation_messages


@pytest.mark.parametrize("call", ["vkEndCommandBuffer", "vkQueueSubmit", "vkWaitSemaphores", "vkBeginCommandBuffer"])
def test_ctrl_c_as_the_driver_returns_drops_no_work(device, call):
    def interrupted(real, *arguments):
        assert real(*arguments) >= lib.VK_SUCCESS
        raise KeyboardInterrupt

    x = vg.zeros(4, device=device)
    device.synchronize()
    vg.add(x, 1, out=x)
    with replaced(call, interrupted), pytest.raises(KeyboardInterrupt):
        [x.numpy() for _ in range(2)]
    assert (x.numpy() == 1).all()
    for turn in range(2, 5):  # comes round to the same command buffers
        assert (vg.add(x, 1, out=x).numpy() == turn).all()
