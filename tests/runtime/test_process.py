"""Threads, teardown and fork. Each runs in a process of its own, whose exit code is part of the result."""

import os
import subprocess
import sys
import textwrap

import pytest

START = "import gc, os, threading, numpy as np, vkgemm as vg\n"


def output_of(script):
    command = [sys.executable, "-W", "ignore", "-c", START + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_eight_threads_make_their_first_calls_at_once_under_an_eager_collector():
    script = """
        gc.set_threshold(1)
        w, sums = np.ones((64, 256), np.float16), {}
        def work(i):
            sums[i] = float(vg.linear(np.full((1 + i % 3, 256), i, np.float32), w).mean())
        threads = [threading.Thread(target=work, args=(i,)) for i in range(8)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(sorted(sums.items()))
    """
    assert output_of(script).strip() == str([(i, 256.0 * i) for i in range(8)])


def test_arrays_may_outlive_their_device_and_the_interpreter():
    script = """
        cycle = [vg.zeros(3)]
        cycle.append(cycle)
        with vg.Device() as device:
            orphan = vg.zeros(3, device=device)
        try:
            orphan.numpy()
        except vg.VkgemmError as error:
            print(error)
    """
    assert "closed" in output_of(script)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork()")
def test_a_forked_child_gets_clear_errors_and_leaves_the_parent_working():
    script = """
        ones = vg.asarray(np.ones(3))
        ones.device.synchronize()
        if os.fork() == 0:
            for use in (ones.numpy, vg.Device, vg.devices, lambda: vg.zeros(1)):
                try:
                    use()
                except vg.VkgemmError as error:
                    print(error, flush=True)
            os._exit(0)
        print(os.wait()[1], ones.numpy().sum())
    """
    *errors, parent = output_of(script).splitlines()
    assert ["spawn" in error for error in errors] == [True] * 4
    assert parent == "0 3.0"
