"""`bench.cliffs` must see each call that does any work, or a cliff could hide from it."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.cliffs import Timing, calls_of, compared
from bench.image_models import ARCHITECTURES


def flops_of(call):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_the_recorded_calls_do_all_of_a_models_arithmetic():
    vit = ARCHITECTURES["vit"]
    calls = [(call.passes_on("meta")["forward"], count) for trains, call, count in calls_of("vit") if not trains]
    assert sum(count * flops_of(call) for call, count in calls) == flops_of(vit.call_of(vit.built("meta"), "meta"))


def test_a_cliff_is_slow_and_takes_a_share_of_its_model():
    times = {"large": (1000, 400), "cliff": (20, 5), "tiny": (5, 1), "worse": (100, 10)}
    ours, theirs = ([Timing("m", "forward", name, 1, us[side]) for name, us in times.items()] for side in (0, 1))
    (row,) = compared(ours, theirs)
    assert [each["call"] for each in row["cliffs"]] == ["worse", "cliff"]
