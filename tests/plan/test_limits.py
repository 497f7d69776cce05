"""Limits that are lowered until small calls pass them. The `limits` conformance cases meet the real ones."""

import dataclasses
import math

import numpy as np
import pytest

import vkgemm as vg
from tests.support import plans
from tests.support.records import RECORDS
from tests.support.views import assert_same, small_integers
from vkgemm._engine import array, first_use
from vkgemm._engine.launch import Request, launch
from vkgemm._oracle import reference, small
from vkgemm._oracle.reference import row_error
from vkgemm._plan import plan
from vkgemm._plan.layout import contiguous
from vkgemm._plan.pack import plan_pack
from vkgemm._plan.paths import PATHS, path_rejection
from vkgemm._runtime import recorder, stream
from vkgemm._weights.samples import random_weights

KIB = 1 << 10
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def paths(device):
    return [path for path in PATHS if not path_rejection(path, device.caps)]


@pytest.fixture
def limited():
    opened = []

    def open_device(**limits):
        opened.append(vg.Device(limits=limits))
        opened[-1]._poison = True
        return opened[-1]

    yield open_device
    for device in opened:
        device.close()
        assert not device._validation_messages


def test_weights_activations_output_and_scratch_each_pass_a_buffer_limit(limited):
    device = limited(max_allocation_size=128 * KIB)
    if device.caps.max_array_size < 1024 * KIB:
        pytest.skip("this device cannot bind a buffer to several allocations")
    x, w = normal(130, 768), random_weights("Q4_0", (400, 768))
    weights = vg.asarray(w, device=device)
    for path in paths(device):
        assert row_error(vg.linear(x, weights, path=path), reference.linear(x, w)) < 2e-3, path
    scratch = vg.explain(vg.linear, x, weights, gate=x, path="plain")._scratch_bytes
    assert min(w.nbytes, x.nbytes, 4 * 130 * 400, max(scratch)) > 128 * KIB
    expected = reference.linear(small.swiglu(x, x), w)
    assert row_error(vg.linear(x, weights, gate=x, path="plain"), expected) < 2e-3
    pieces = max(len(allocation.memories) for allocation in device._executor.context.heaps.allocations)
    assert pieces > 1


def test_without_sparse_binding_a_large_array_is_refused_at_once(limited):
    device = limited(max_allocation_size=128 * KIB)
    pool = device._executor.context.pool
    pool._caps = dataclasses.replace(pool._caps, max_sparse_size=0)
    with pytest.raises(vg.OutOfMemoryError, match=r"262,144 bytes is over the 131,072 .* split it by rows"):
        vg.zeros((256, 256), device=device)
    assert_same(vg.asarray([1.0], device=device), np.ones(1, np.float32))


def test_an_expert_past_weight_2_to_the_32():
    """Only the last expert is filled, so the rest is memory that a CPU driver never touches."""
    last, x = random_weights("Q2_K", (4096, 4096)), normal(1, 4096)
    with vg.Device() as device:
        w = array.allocate(device, contiguous("Q2_K", (257, 4096, 4096)))
        blocks = vg.asarray(last.blocks, device=device)
        launch(device, Request(plan_pack, (w._layout, 256 * 4096, 4096)), (blocks, w))
        assert row_error(vg.moe_linear(x, w, [[256]])[:, 0], reference.linear(x, last)) < 2e-3


def test_600_000_rows_pass_one_axis_of_the_grid(limited):
    device, x, w = limited(max_workgroup_count=65535), normal(1, 32), normal(600_000, 32).astype(np.float16)
    path = "matvec" if "matvec" in paths(device) else None
    assert path is None or math.prod(vg.explain(vg.linear, x, w, path=path)._dispatches[0].grid) > 65535
    assert row_error(vg.linear(x, vg.asarray(w, device=device), path=path), reference.linear(x, w)) < 2e-3


def test_the_helper_kernels_fold_their_grids_too(limited):
    device = limited(max_workgroup_count=9)
    host, w = normal(130, 768), random_weights("Q4_0", (100, 768))
    x, weights, ids = vg.asarray(host, device=device), vg.asarray(w, device=device), np.arange(130) % 100
    experts, chosen, shares = random_weights("Q4_0", (3, 65, 768)), ids[:, None] % 3, normal(130, 1)
    q, k = normal(1, 4, 33, 64), normal(1, 2, 70, 64)
    cache = vg.KVCache(1, 2, 70, 64, k_format="f32", v_format="f32", device=device)
    cache.append(k, k)
    for found, expected in [
        (x.T.astype(np.float32), host.T),
        (vg.embedding(weights, ids), vg.dequantize(w)[ids]),
        *((vg.linear(x, weights, path=path), reference.linear(host, w)) for path in set(paths(device)) - {"matvec"}),
        (vg.moe_linear(x, experts, chosen, weights=shares), reference.moe_linear(host, experts, chosen, shares)),
        (vg.rms_norm(x, host[0]), small.rms_norm(host, host[0])),
        (vg.rope(x, ids), small.rope(host, ids)),
        (vg.add(x, x), 2 * host),
        (vg.argmax(x), host.argmax(-1)),
        (vg.attention(q, cache.k, cache.v), reference.attention(q, k, k)[0]),
    ]:
        assert row_error(found, expected) < 2e-3


@pytest.mark.thorough
@pytest.mark.parametrize("kib", [16, 32, 48])
@pytest.mark.parametrize(("d", "dv"), [(256, 256), (576, 512)])
def test_wide_heads_fit_little_shared_memory(limited, kib, d, dv):
    device = limited(max_shared_memory=kib * KIB)
    q, k, v = (normal(*shape).astype(np.float16) for shape in ((1, 2, 9, d), (1, 1, 40, d), (1, 1, 40, dv)))
    assert row_error(vg.attention(vg.asarray(q, device=device), k, v), reference.attention(q, k, v)[0]) < 5e-3


@pytest.fixture
def as_a_gpu():
    with vg.Device(disable=["subgroup_ops"]) as device:
        device._caps = dataclasses.replace(device.caps, kind="discrete")
        yield device
    assert not device._validation_messages


@pytest.mark.parametrize("captured", [False, True])
def test_queued_products_are_submitted_in_bounded_batches(as_a_gpu, monkeypatch, captured):
    """The dispatches are dropped, since a CPU driver would take an hour."""
    x = vg.empty((4096, 4096), np.float16, device=as_a_gpu)
    as_a_gpu._caps = dataclasses.replace(as_a_gpu.caps, slowness=(("matmul_plain", 1.0),))  # or it is timed first
    as_a_gpu._verdicts["matmul_plain"] = True
    each_us = sum(dispatch.estimate_us for dispatch in vg.explain(vg.linear, x, x)._dispatches)
    buffers, queue = [], as_a_gpu._executor.context.stream
    monkeypatch.setattr(recorder, "_dispatch", lambda commands, *grid: buffers.append((commands, queue.last_ticket)))
    if captured:
        with as_a_gpu.capture() as graph:
            results = [vg.linear(x, x).shape for _ in range(100)]
        graph.replay()
    else:
        results = [vg.linear(x, x).shape for _ in range(100)]
    assert len(buffers) == len(results) <= each_us * 100 / stream.BATCH_US
    assert (
        max(map(buffers.count, buffers)) * each_us <= (stream.GRAPH_BATCH_US if captured else stream.BATCH_US) + each_us
    )
    assert queue.last_ticket >= len(set(buffers))


@pytest.mark.parametrize("captured", [False, True])
def test_one_long_call_is_submitted_in_parts(as_a_gpu, monkeypatch, captured):
    q, k = small_integers((3, 7, 40, 8)), small_integers((3, 7, 20, 8), seed=1)
    arrays = [vg.asarray(each, device=as_a_gpu) for each in (q, k, k)]
    whole = vg.explain(vg.attention, *arrays)._dispatches[0]
    monkeypatch.setattr(plan, "LONGEST_DISPATCH_US", whole.estimate_us / 4)
    for name in ("FIRST_BATCH_US", "BATCH_US", "GRAPH_BATCH_US"):
        monkeypatch.setattr(stream, name, whole.estimate_us / 8)
    as_a_gpu.synchronize()  # after which batches start anew
    queue = as_a_gpu._executor.context.stream
    before = queue.flush()
    if captured:
        with as_a_gpu.capture() as graph:
            out = vg.attention(*arrays)
        graph.replay()
    else:
        out = vg.attention(*arrays)
    assert queue.last_ticket - before >= 4
    assert row_error(out, reference.attention(q, k, k)[0]) < 5e-3


def test_a_device_far_slower_than_its_estimate_gets_shorter_dispatches(as_a_gpu, monkeypatch):
    """A CPU driver is taken for a GPU here, so it really is. On a GPU the clock is made to say so."""
    x = vg.asarray(small_integers((256, 64)), device=as_a_gpu)
    (estimated,) = vg.explain(vg.linear, x, x)._dispatches
    monkeypatch.setattr(plan, "TRUSTED_US", estimated.estimate_us / 2)
    monkeypatch.setattr(plan, "LONGEST_DISPATCH_US", estimated.estimate_us * 2)
    monkeypatch.setattr(first_use, "TIMED_SCALE", 1)
    if vg.devices()[0].kind != "cpu":
        monkeypatch.setattr(first_use, "time_trial_us", lambda *_: 1e4)
    with as_a_gpu.capture() as graph:
        y = vg.linear(x, x)
    graph.replay()
    assert_same(y, x.numpy() @ x.numpy().T)
    (measured,) = vg.explain(vg.linear, x, x)._dispatches
    assert (estimated.part_height, measured.part_height > 0) == (0, True)
    assert measured.estimate_us > 8 * estimated.estimate_us


def test_sizes_past_32_bits_are_refused_before_any_work(device):
    row = vg.zeros((70_000, 1), device=device)
    with pytest.raises((vg.UnsupportedError, vg.OutOfMemoryError), match="split"):
        vg.add(row[:, :, None], vg.zeros((70_000, 16), device=device))


def test_rows_that_a_kernel_cannot_index_are_refused_or_go_to_another():
    caps = RECORDS["nvidia-hopper"]
    for format, k in (("F32", 1 << 30), ("Q8_0", 1 << 29)):
        with pytest.raises(vg.UnsupportedError, match="past the kernels' 32 bits"):
            plans.linear(caps, format, 1, 1, k, "F16")
    assert plans.linear(caps, "F16", 64, 512, 1 << 26).path == "plain"
    with pytest.raises(vg.UnsupportedError, match="too far apart for the coopmat2 path"):
        plans.linear(caps, "F16", 64, 512, 1 << 26, path="coopmat2")


def test_batches_start_small_after_a_wait_and_grow_to_their_limit(device):
    queue = device._executor.context.stream
    for _ in range(2):
        device.synchronize()
        ends = []
        for step in range(600):
            ticket = queue.last_ticket
            queue.barrier()
            queue.add_work(100)
            ends += [100 * (step + 1)] * (queue.last_ticket - ticket)
        sizes = np.diff(ends, prepend=0).tolist()
        assert sizes == sorted(sizes)
        assert (sizes[0], sizes[-1]) == (stream.FIRST_BATCH_US + 100, stream.BATCH_US + 100)
