"""What the conformance cases of the recurrent layers leave out: steps, graphs, host arrays, limits and bad input."""

import dataclasses
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vkgemm as vg
from tests.ops.test_bad_input import forbid_work
from tests.support import plans
from tests.support.records import RECORDS
from tests.support.specialized import Specialized
from tests.support.views import assert_same
from vkgemm._oracle import recurrent as reference
from vkgemm._oracle.reference import row_error
from vkgemm._oracle.tolerances import RECURRENCE
from vkgemm._plan.plan import LONGEST_DISPATCH_US

RNG = np.random.default_rng(0)
TOKENS, CHANNELS = 30, 96
X, WEIGHT = RNG.standard_normal((2, TOKENS, CHANNELS), np.float32), RNG.standard_normal((CHANNELS, 4), np.float32)
G, BETA = -RNG.random((2, TOKENS, 2), np.float32), RNG.random((2, TOKENS, 2), np.float32)


def new_states(sequences=2):
    return [np.zeros((sequences, *shape), np.float32) for shape in ((CHANNELS, 3), (2, 24, 24))]


def split(x):
    heads = x.reshape(*x.shape[:2], 4, 24)
    return heads[:, :, :1], heads[:, :, 1:2], heads[:, :, 2:]


def layer(x, weight, g, beta, states, **counts):
    mixed = vg.causal_conv(x, weight, states[0], activation="silu", **counts)
    return vg.gated_delta_rule(*split(mixed), g, beta, states[1], normalize_qk=True, **counts)


def exact_layer(x, g, beta, states, **counts):
    mixed, states[0] = reference.causal_conv(x, WEIGHT, states[0], activation="silu", **counts)
    y, states[1] = reference.gated_delta_rule(*split(mixed), g, beta, states[1], normalize_qk=True, **counts)
    return y


def assert_close(found, expected):
    assert row_error(np.reshape(found, (len(found), -1)), expected.reshape(len(expected), -1)) < RECURRENCE


def on(device, *arrays):
    return [vg.asarray(each, device=device) for each in arrays]


@settings(max_examples=15)
@given(st.sets(st.integers(1, TOKENS - 1), max_size=6))
def test_steps_of_any_lengths_give_the_bits_of_one_call(device, cuts):
    x, weight, g, beta = on(device, X, WEIGHT, G, BETA)
    states, stepped = on(device, *new_states()), on(device, *new_states())
    whole = layer(x, weight, g, beta, states).numpy()
    for first, end in pairwise([0, *sorted(cuts), TOKENS]):
        assert_same(layer(x[:, first:end], weight, g[:, first:end], beta[:, first:end], stepped), whole[:, first:end])
    for one, other in zip(states, stepped, strict=True):
        assert_same(one, other.numpy())


@pytest.mark.parametrize(
    ("name", "rows", "replays"),
    [("lengths", 2, ([30, 1], [0, 2], [7, 30])), ("offsets", 1, ([0, 29, 30], [0, 0, 2], [3, 4, 20]))],
)
def test_a_graph_replays_with_new_counts(device, name, rows, replays):
    x, weight, g, beta, counts = on(device, X[:rows], WEIGHT, G[:rows], BETA[:rows], replays[0])
    states, exact = on(device, *new_states()), new_states()
    with device.capture() as graph:
        y = layer(x, weight, g, beta, states, **{name: counts})
    for values in replays:
        counts.copy_from(values)
        graph.replay()
        assert_close(y.numpy(), exact_layer(X[:rows], G[:rows], BETA[:rows], exact, **{name: values}))


def test_host_arrays_give_an_ndarray_and_get_their_states_back(device):
    conv_state, state = new_states(4)
    states, exact = [conv_state[::2], state[1::2]], new_states()
    y = layer(X, WEIGHT, G, BETA, states, lengths=[30, 4])
    assert isinstance(y, np.ndarray)
    assert_close(y, exact_layer(X, G, BETA, exact, lengths=[30, 4]))
    for found, expected in zip(states, exact, strict=True):
        assert_close(found, expected)
    assert not conv_state[1::2].any()


def test_a_host_state_is_refused_during_capture(device):
    x, weight = on(device, X, WEIGHT)
    with pytest.raises(vg.VkgemmError, match="during capture"), device.capture():
        vg.causal_conv(x, weight, new_states()[0])


def test_offsets_that_fall_spoil_only_the_tokens_that_two_sequences_claim(device):
    x, weight, g, beta, offsets = on(device, X[:1], WEIGHT, G[:1], BETA[:1], [0, 20, 10, 25])
    y = layer(x, weight, g, beta, on(device, *new_states(3)), offsets=offsets).numpy()
    assert_close(y[:, :10], exact_layer(X[:1, :10], G[:1, :10], BETA[:1, :10], new_states(1)))
    assert np.isfinite(y).all()
    assert not y[:, 25:].any()


def test_a_small_grid_and_little_shared_memory():
    with vg.Device(limits={"max_workgroup_count": 3, "max_shared_memory": 3072}) as device:
        y = layer(*on(device, X, WEIGHT, G, BETA), on(device, *new_states()))
        assert_close(y.numpy(), exact_layer(X, G, BETA, new_states()))


def test_a_layer_on_views_is_two_dispatches(device):
    x, weight, g, beta, *states = on(device, X, WEIGHT, G, BETA, *new_states())
    assert len(vg.explain(vg.causal_conv, x[:, ::-2], weight, states[0])._dispatches) == 1
    assert len(vg.explain(vg.gated_delta_rule, *split(x), g, beta, states[1])._dispatches) == 1


@pytest.mark.parametrize("record", RECORDS)
def test_a_new_length_makes_no_new_pipeline(record):
    found = {
        (each.module, each.threads, *each.constants.items())
        for tokens in (1, 2, 7, 512, 5000)
        for plan in plans.recurrent_layer(RECORDS[record], 2, tokens, 128)
        for each in plan._dispatches
    }
    assert len(found) == len({module for module, *_ in found})


@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize("d", [1, 100, 128, 256, 512])
def test_every_head_size_fits_the_least_shared_memory_that_vulkan_allows(record, d):
    caps = dataclasses.replace(RECORDS[record], max_shared_memory=16384)
    _, rule = plans.recurrent_layer(caps, 1, 9, d)
    for plan in (rule, plans.selective_scan(caps, 9, 64, d), plans.whole_delta_layer(caps, 1, d)):
        assert max(Specialized(each).shared_bytes() for each in plan._dispatches) <= caps.max_shared_memory


@pytest.mark.parametrize(
    ("record", "has_chunks"),
    {"nvidia-hopper": True, "amd-rdna4": True, "radv-rdna2": False, "anv-alchemist": False, "lavapipe": False}.items(),
)
def test_only_a_prompt_takes_the_chunks_and_only_where_they_are_faster(record, has_chunks):
    caps = RECORDS[record]
    found = {tokens: list(plans.recurrent_layer(caps, 1, tokens, 128))[1] for tokens in (1, 8, 512)}
    assert [each.path for each in found.values()] == ["plain", "plain", "coopmat" if has_chunks else "plain"]
    assert max(Specialized(each).shared_bytes() for each in found[512]._dispatches) <= caps.max_shared_memory
    assert list(plans.recurrent_layer(caps, 64, 1, 128, is_ragged=True))[1].path == "plain"


@pytest.mark.parametrize("record", [name for name, caps in RECORDS.items() if caps.driver_id != "moltenvk"])
def test_a_whole_layer_is_one_dispatch_for_a_token(record):
    assert [each.module for each in plans.whole_delta_layer(RECORDS[record], 1, 128)._dispatches] == ["delta_step"]


def whole_layer_operands():
    rng = np.random.default_rng(1)
    z, a, b = rng.standard_normal((2, TOKENS, 2, 24), np.float32), G, BETA
    return {"x": X, "z": z, "a": a, "b": b}, {
        "conv_weight": WEIGHT,
        "rate": G[0, 0],
        "dt_bias": BETA[0, 0],
        "norm_weight": X[0, 0, :24],
    }


def test_a_whole_layer_s_tokens_replay_as_its_prompt_runs(device):
    tokens, weights = whole_layer_operands()
    expected, *new = reference.gated_delta_layer(*tokens.values(), *weights.values(), *new_states())
    token, states = on(device, *(each[:, :1] for each in tokens.values())), on(device, *new_states())
    operands = (*token, *on(device, *weights.values()), *states)
    with device.capture() as graph:
        y = vg.gated_delta_layer(*operands)
    for place in range(TOKENS):
        for buffer, values in zip(token, tokens.values(), strict=True):
            buffer.copy_from(values[:, place : place + 1])
        graph.replay()
        assert_close(y.numpy(), expected[:, place])
    for found, wanted in zip(states, new, strict=True):
        assert_close(found.numpy(), wanted)


def test_tuning_leaves_a_state_alone(device):
    x, g, beta, state = on(device, X, G, BETA, new_states()[1])
    assert vg.tune(vg.gated_delta_rule, *split(x), g, beta, state).path == "plain"
    assert not state.numpy().any()


def test_a_long_input_is_cut_for_the_watchdog():
    small_gpu = dataclasses.replace(RECORDS["radv-rdna3"], compute_units=2)
    _, plan = plans.recurrent_layer(small_gpu, 8, 100_000, 128, path="plain")
    assert max(each.arguments["last"] - each.arguments["first"] for each in plan._dispatches) <= 4096
    assert max(each.estimate_us * each.part_height / each.grid[1] for each in plan._dispatches) <= LONGEST_DISPATCH_US
    assert all(each.part_height for each in plan._dispatches)


def conv(**changes):
    vg.causal_conv(**{"x": X, "weight": WEIGHT, "state": new_states()[0], **changes})


def rule(**changes):
    operands = dict(zip("qkv", split(X), strict=True)) | {"g": G, "beta": BETA, "state": new_states()[1]}
    vg.gated_delta_rule(**operands | changes)


def whole(**changes):
    tokens, weights = whole_layer_operands()
    vg.gated_delta_layer(**tokens | weights | dict(zip(("conv_state", "state"), new_states(), strict=True)) | changes)


def scan(**changes):
    vg.selective_scan(**{"x": V, "dt": BETA, "a": G[0, 0], "b": K, "c": K, "state": new_states()[1], **changes})


_, K, V = split(X)
WIDE = np.zeros((2, TOKENS, 1, 513), np.float32)
# Each takes X on the device.
MISTAKES = [
    (TypeError, "x must be float32", lambda x: conv(x=X.astype(np.int32))),
    (TypeError, "state must be an array", lambda x: conv(state=None)),
    (TypeError, "state is updated in place", lambda x: conv(state=new_states()[0].tolist())),
    (TypeError, "state must be float32, not float64", lambda x: conv(state=np.zeros((2, CHANNELS, 3)))),
    (ValueError, r"x \(30, 96\) and weight", lambda x: conv(x=X[0])),
    (ValueError, r"x .* and weight \(96, 1, 4\)", lambda x: conv(weight=WEIGHT[:, None])),
    (ValueError, r"x .* and weight \(96, 0\)", lambda x: conv(weight=WEIGHT[:, :0])),
    (ValueError, "bias must have shape", lambda x: conv(bias=WEIGHT[0])),
    (ValueError, "for 4 taps, state", lambda x: conv(state=new_states()[0][..., :2])),
    (ValueError, r"state must have shape \(2, 96, 3\)", lambda x: conv(state=new_states(3)[0])),
    (ValueError, "state .* must be contiguous", lambda x: conv(state=x.transpose(0, 2, 1))),
    (ValueError, "x and state overlap", lambda x: conv(x=x, state=x.reshape(2, CHANNELS, TOKENS))),
    (ValueError, "state and out overlap", lambda x: conv(out=x, state=x.reshape(2, CHANNELS, TOKENS))),
    (vg.UnsupportedError, "the state can keep 64", lambda x: conv(state=np.zeros((2, CHANNELS, 65), np.float32))),
    (ValueError, "activation must be", lambda x: conv(activation="gelu")),
    (ValueError, "out has shape", lambda x: conv(out=x[0])),
    (ValueError, "give offsets .* not both", lambda x: conv(offsets=[0, 1], lengths=[1, 1])),
    (ValueError, r"lengths must have shape \(2,\)", lambda x: conv(lengths=[1])),
    (TypeError, "lengths must be int32", lambda x: conv(lengths=[1.0, 2.0])),
    (ValueError, r"lengths must lie in 0..30, not \[-1", lambda x: conv(lengths=[-1, 2])),
    (ValueError, r"lengths must lie in 0..30, not \[31", lambda x: rule(lengths=[31, 2])),
    (ValueError, "a ragged batch takes", lambda x: rule(offsets=[0, 1, 2])),
    (ValueError, r"offsets must rise .*\[0 2 1\]", lambda x: conv(x=X[:1], offsets=[0, 2, 1])),
    (ValueError, "offsets must rise .*31", lambda x: conv(x=X[:1], offsets=[0, 2, 31])),
    (TypeError, "beta must be float32", lambda x: rule(beta=BETA > 0)),
    (ValueError, "q .* and k .* must both be", lambda x: rule(k=V)),
    (ValueError, "v's 1 heads must be a multiple of k's 2", lambda x: rule(q=V, k=V, v=K)),
    (ValueError, "g .* and beta .* must both have", lambda x: rule(g=G[..., :1])),
    (ValueError, r"state must have shape \(2, 2, 24, 24\)", lambda x: rule(state=x)),
    (vg.UnsupportedError, "dk can be at most 512", lambda x: rule(q=WIDE, k=WIDE)),
    (ValueError, "scale must be", lambda x: rule(scale=np.nan)),
    (TypeError, "normalize_qk must be True or False", lambda x: rule(normalize_qk="no")),
    (ValueError, "path must be None or one of", lambda x: rule(path="fast")),
    (ValueError, "for x .*, z .* must be", lambda x: whole(z=X)),
    (ValueError, r"x's 96 channels must be 2 \* hk \* 25", lambda x: whole(state=np.zeros((2, 2, 25, 24), "f4"))),
    (ValueError, r"conv_state must have shape \(2, 96, 3\)", lambda x: whole(conv_state=new_states(3)[0])),
    (ValueError, "for 4 taps, conv_state", lambda x: whole(conv_state=new_states()[0][..., :2])),
    (ValueError, "x and conv_state overlap", lambda x: whole(x=x, conv_state=x.reshape(2, CHANNELS, TOKENS))),
    (ValueError, r"rate must have shape \(2,\)", lambda x: whole(rate=G)),
    (ValueError, r"norm_weight must have shape \(24,\)", lambda x: whole(norm_weight=WEIGHT[0])),
    (TypeError, "transpose_heads must be True or False", lambda x: whole(transpose_heads=1)),
    (ValueError, "eps must be at least 0", lambda x: whole(eps=-1)),
    (ValueError, "x .* and b .* and c .* both", lambda x: scan(c=V)),
    (ValueError, "x's 1 heads must be a multiple of b's 2 groups", lambda x: scan(x=K, b=V, c=V)),
    (ValueError, "dt must have shape", lambda x: scan(dt=G[0])),
    (ValueError, r"a must have shape \(2,\) or \(2, 24\)", lambda x: scan(a=G[0])),
    (ValueError, r"dt_bias must have shape \(2,\)", lambda x: scan(dt_bias=G[0])),
    (vg.UnsupportedError, "n can be at most 512", lambda x: scan(b=WIDE, c=WIDE)),
    (TypeError, "dt_limit must be two numbers", lambda x: scan(dt_limit=0.1)),
    (ValueError, "dt_limit must be the least", lambda x: scan(dt_limit=(1, np.nan))),
    (ValueError, "gate must have x's shape", lambda x: vg.gated_rms_norm(x, X[0], X[0, 0])),
    (ValueError, r"x .* must be \[..., d\]", lambda x: vg.gated_rms_norm(x, x, WEIGHT[0])),
]


@pytest.mark.parametrize(("kind", "message", "mistake"), MISTAKES, ids=[message for _, message, _ in MISTAKES])
def test_mistakes_are_refused_before_any_work(device, monkeypatch, kind, message, mistake):
    x = vg.asarray(X, device=device)
    with monkeypatch.context() as patch:
        forbid_work(patch)
        with pytest.raises(kind, match=f"^(causal_conv|gated_\\w+|selective_scan): {message}"):
            mistake(x)
    assert_same(x, X)


def test_a_state_on_the_device_must_be_float32_too(device):
    with pytest.raises(TypeError, match="state must be float32, not float16"):
        conv(state=vg.zeros((2, CHANNELS, 3), np.float16, device=device))
