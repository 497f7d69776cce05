"""Under MoltenVK, no dispatch passes data between its workgroups."""

import dataclasses
import re

import numpy as np
import pytest

import vkgemm as vg
from tests.support import plans
from tests.support.paths import ROOT
from tests.support.records import RECORDS
from vkgemm._conformance.expect import F32, expect_close
from vkgemm._oracle import recurrent, reference, tolerances


@pytest.fixture
def molten():
    with vg.Device() as device:
        device._caps = dataclasses.replace(device.caps, driver_id="moltenvk")
        yield device


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_no_other_kernel_has_a_coherent_buffer():
    """A new one must heed the quirk too, unless it keeps to one workgroup, as penalize does."""
    found = {path.stem for path in ROOT.glob("shaders/*/*.*") if re.search(r"coherent buffer", path.read_text())}
    assert found == {"attention_step", "delta_step", "penalize"}


def test_an_apple_gpu_gets_neither_step():
    caps = RECORDS["moltenvk-m1"]
    assert not list(plans.steps(caps, 1, 8, 2, 256, 128))
    assert "delta_step" not in [each.module for each in plans.whole_delta_layer(caps, 1, 128)._dispatches]


def test_attend_takes_the_separate_kernels(molten):
    q, k, v = (normal(seed, 1, heads, 4, 8).astype(np.float16) for seed, heads in enumerate((2, 1, 1)))
    cache = vg.KVCache(1, 1, 4, 8, device=molten)
    cache.append(k[:, :, :3], v[:, :, :3])
    with molten.profile() as profile:
        out = cache.attend(*(vg.asarray(each[:, :, 3:], device=molten) for each in (q, k, v)))
    assert "attention_step" not in str(profile)
    expect_close(out.numpy(), reference.attention(q[:, :, 3:], k, v)[0], np.float16, tolerances.ATTENTION)


@pytest.mark.parametrize("key_heads", [1, 2])
def test_a_delta_layer_is_one_dispatch_only_if_no_key_head_is_shared(molten, key_heads):
    channels = 16 * key_heads + 16
    shapes = [(1, 1, channels), (1, 1, 2, 8), (1, 1, 2), (1, 1, 2), (channels, 4), (2,), (2,), (8,)]
    given = [normal(seed, *shape) for seed, shape in enumerate((*shapes, (1, channels, 3), (1, 2, 8, 8)))]
    with molten.profile() as profile:
        y = vg.gated_delta_layer(*(vg.asarray(each, device=molten) for each in given))
    assert ("delta_step" in str(profile)) == (key_heads == 2)
    expect_close(y.numpy(), recurrent.gated_delta_layer(*given)[0], F32, tolerances.RECURRENCE)
