"""Times calls by GPU timestamps, as a chain of dependent operations."""

import statistics
import time
from collections.abc import Callable

from vkgemm._engine.device import Device

SAMPLES = 5
SAMPLE_US = 2000.0  # long enough to drown the cost of starting a graph
MOST_REPEATS = 256


def measure(
    device: Device,
    call: Callable[[int], object],
    *,
    warmup_s: float,
    min_repeats: int = 1,
    sample_us: float = SAMPLE_US,
) -> float:
    """The median microseconds of `call(i)`, run for a multiple of `min_repeats` values of i.

    A barrier follows each call, as it would in a model. The warm-up matters: an idle GPU lowers its clock.
    """
    with Stopwatch(device) as watch:
        first = watch.time_us(call, min_repeats, samples=1, warmup_s=0)
        rounds = max(1, min(round(sample_us / max(first * min_repeats, 1)), MOST_REPEATS // min_repeats))
        return watch.time_us(call, rounds * min_repeats, SAMPLES, warmup_s)


class Stopwatch:
    """Two timestamps, which serve any number of timings."""

    def __init__(self, device: Device) -> None:
        from vkgemm._runtime.timestamps import Timestamps

        with device._lock:
            self._device, self._stamps = device, Timestamps(device._ready().context, 2)

    def __enter__(self) -> "Stopwatch":
        return self

    def __exit__(self, *exception: object) -> None:
        self._device.synchronize()
        self._stamps.close()

    def time_us(self, call: Callable[[int], object], repeats: int, samples: int, warmup_s: float) -> float:
        device, executor = self._device, self._device._ready()
        with device.capture() as graph:
            with device._lock:
                self._stamps.write(executor.recorder(), 0)
            for i in range(repeats):
                call(i)
                with device._lock:
                    executor.recorder().barrier()
            with device._lock:
                self._stamps.write(executor.recorder(), 1)
        times: list[float] = []
        warm_at = time.perf_counter() + warmup_s
        while len(times) < samples:
            is_warm = time.perf_counter() >= warm_at
            graph.replay()
            device.synchronize()
            times += [self._stamps.microseconds()[1] / repeats] * is_warm
        return float(statistics.median(times))
