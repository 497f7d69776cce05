"""Ctrl-C ends any wait, and costs none of the work that was asked for before it."""

import contextlib
import itertools
import linecache
import signal
import sys
import threading

import numpy as np
import pytest

import vkgemm as vg
from tests.runtime.test_lost_device import BLOCKING, with_work_recorded
from tests.support.driver_faults import replaced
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


def interrupted_at(step, action):
    """Runs `action` with Ctrl-C at its `step`-th line or call inside vkgemm. False if it has fewer."""
    steps = itertools.count()

    def trace(frame, event, argument):
        is_ours = frame.f_globals["__name__"].startswith("vkgemm.")
        # A real signal cannot land between a `with` block's end and the release of a lock, which is C code.
        is_release = "with " in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if is_ours and event in ("call", "line") and not is_release and next(steps) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Ctrl-C in a finalizer
@pytest.mark.parametrize("scope", ["capture", "profile"])
def test_ctrl_c_at_any_line_of_a_scope_leaves_the_device_working(scope):
    with vg.Device() as device:
        x = vg.zeros(4, device=device)

        def open_and_close():
            with getattr(device, scope)():
                pass

        for step in itertools.count():
            if not interrupted_at(step, open_and_close):
                break
            assert (vg.add(x, 1, out=x).numpy() == step + 1).all()
            open_and_close()
        assert step > 40
    # An interrupt straight after the driver has made a query pool loses its handle, which does no harm.
    assert [text for text in device._validation_messages if "has not been destroyed" not in text] == []


def test_a_capture_opened_by_an_exit_stack_stays_open(device):
    x, graph = vg.zeros(4, device=device), device.capture()
    assert hasattr(graph, "__exit__")
    with contextlib.ExitStack() as stack:
        stack.enter_context(graph)
        vg.add(x, 1, out=x)
    assert not x.numpy().any()
    graph.replay()
    assert (x.numpy() == 1).all()
