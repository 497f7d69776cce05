import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vkgemm as vg
from vkgemm._ops.call import _describers

X, ROW, HEADS = np.ones((2, 32), np.float32), np.ones(32, np.float32), np.ones((1, 2, 2, 32), np.float32)
SQUARE, IDS = np.ones((2, 2), np.float32), np.zeros((2, 2), np.int32)
# Every array that each operation takes.
TOKEN = HEADS[:, :1, :1]
OPERANDS = {
    vg.linear: {"x": X, "w": X, "bias": SQUARE[0], "residual": SQUARE, "norm": ROW, "gate": X, "out": SQUARE},
    vg.matmul: {"a": X, "b": X.T, "out": SQUARE},
    vg.moe_linear: {
        "x": X,
        "w": HEADS[0],
        "expert_ids": IDS,
        "weights": SQUARE,
        "bias": SQUARE,
        "residual": SQUARE,
        "norm": ROW,
        "gate": X,
        "out": SQUARE,
    },
    vg.moe_route: {"logits": X, "bias": ROW, "expert_scales": ROW},
    vg.rotate: {"x": X, "cos": ROW, "sin": ROW, "norm": ROW, "out": X},
    vg.scaled_mm: {
        "a": X.astype(np.int8),
        "b": X.astype(np.int8),
        "a_scale": X[:, :1],
        "b_scale": X[:, :1],
        "out": SQUARE,
    },
    vg.attention: {
        "q": HEADS,
        "k": HEADS,
        "v": HEADS,
        "mask": SQUARE,
        "kv_lengths": [2],
        "alibi_slopes": SQUARE[0],
        "sinks": SQUARE[0],
        "block_table": IDS[:1],
        "q_offsets": IDS[0],
        "out": HEADS,
    },
    vg.merge_attention: {"out_a": HEADS, "lse_a": SQUARE[None], "out_b": HEADS, "lse_b": SQUARE[None]},
    vg.rms_norm: {"x": X, "weight": ROW, "residual": X, "out": X},
    vg.rope: {"x": X, "positions": IDS[0], "factors": ROW[:16], "out": X},
    vg.swiglu: {"gate": X, "up": X, "out": X},
    vg.add: {"a": X, "b": X, "out": X},
    vg.embedding: {"w": X, "ids": IDS[0], "out": X},
    vg.argmax: {"x": X, "out": IDS[0]},
    vg.sample: {"logits": X, "temperature": SQUARE[0], "seed": IDS[0], "history": IDS, "out": IDS[0]},
    vg.topk_softmax: {"logits": X, "weights": SQUARE, "ids": IDS},
    vg.adamw_step: {"params": X, "grads": X, "m": X, "v": X, "step": [1]},
    vg.gated_delta_rule: {
        **dict.fromkeys(("q", "k", "v", "out"), HEADS),
        **dict.fromkeys(("g", "beta"), HEADS[..., 0]),
        "state": np.zeros((1, HEADS.shape[2], 32, 32), np.float32),
        "lengths": [1],
    },
    vg.gated_delta_layer: {
        **dict.fromkeys(("z", "out"), TOKEN),
        **dict.fromkeys(("a", "b"), TOKEN[..., 0]),
        **dict.fromkeys(("rate", "dt_bias"), ROW[:1]),
        "x": np.ones((1, 1, 96), np.float32),
        "conv_weight": np.ones((96, 1), np.float32),
        "conv_bias": np.ones(96, np.float32),
        "norm_weight": ROW[:32],
        "conv_state": np.zeros((1, 96, 1), np.float32),
        "state": np.zeros((1, 1, 32, 32), np.float32),
    },
    vg.selective_scan: {
        **dict.fromkeys(("x", "b", "c", "out"), TOKEN),
        **dict.fromkeys(("a", "d", "dt_bias"), ROW[:1]),
        "dt": TOKEN[..., 0],
        "state": np.zeros((1, 1, 32, 32), np.float32),
    },
    vg.gated_rms_norm: {"x": X, "gate": X, "weight": ROW, "out": X},
    vg.causal_conv: {"x": X[None], "weight": X.T, "state": X.T[None].copy(), "bias": ROW, "offsets": [0, 1]},
    vg.conv: {"x": X[None], "weight": X[None], "bias": ROW[:1], "out": TOKEN[0, ..., :1]},
    vg.conv_backward: {"dy": TOKEN[0, ..., :1], "x": X[None], "weight": X[None]},
    vg.group_norm: {"x": X.T[None], "weight": ROW, "bias": ROW},
    vg.KVCache.append: {"k": HEADS, "v": HEADS, "rope_factors": ROW[:16]},
    vg.KVCache.attend: {"q": HEADS, "k": HEADS, "v": HEADS, "rope_factors": ROW[:16], "out": HEADS},
}
GENERAL_OPERANDS = dict.fromkeys(("x", "a", "b", "x1", "x2", "weight", "bias", "out"), IDS) | {"condition": IDS > 0}


@pytest.fixture(scope="module")
def other():
    with vg.Device() as other:
        yield other
    assert not other._validation_messages


def call(op, device, **arrays):
    if op is vg.topk_softmax:
        return op(arrays["logits"], 2, out=(arrays["weights"], arrays["ids"]))
    if op is vg.moe_route:
        return op(k=2, **arrays)
    if op is vg.group_norm:
        return op(groups=2, **arrays)
    if op in (vg.KVCache.append, vg.KVCache.attend):
        return op(vg.KVCache(1, 2, 8, 32, device=device), **arrays, rope_base=1e4)
    return op(**arrays, **({"lr": 0.1} if op is vg.adamw_step else {}))


@pytest.mark.parametrize("op", [op for op in _describers if op not in OPERANDS], ids=lambda op: op.__name__)
def test_every_other_operation_refuses_them_too(device, other, op):
    names = [name for name in inspect.signature(op).parameters if name in GENERAL_OPERANDS]
    assert names
    for stray in names[1:]:
        arrays = {name: vg.asarray(GENERAL_OPERANDS[name], device=other if name == stray else device) for name in names}
        out = {"out": arrays.pop("out")} if "out" in names else {}
        with pytest.raises(ValueError, match="different devices"):
            op(*arrays.values(), **out)


@pytest.mark.parametrize("op", OPERANDS, ids=lambda op: op.__qualname__)
def test_any_one_operand_on_another_device_is_an_error(device, other, op):
    names = re.escape(op.__qualname__) + "|attention" * (op is vg.KVCache.attend)
    for stray in OPERANDS[op]:
        arrays = {name: vg.asarray(a, device=other if name == stray else device) for name, a in OPERANDS[op].items()}
        with pytest.raises(ValueError, match=f"^({names}): .*different devices"):
            call(op, device, **arrays)


@pytest.mark.parametrize("tool", [vg.explain, vg.tune])
def test_explain_and_tune_refuse_them_too(device, other, tool):
    with pytest.raises(ValueError, match="different devices"):
        tool(vg.linear, vg.asarray(X, device=device), vg.asarray(X, device=other))


def test_two_devices_work_at_once(device, other):
    def count(on, step):
        x = vg.zeros(4, device=on)
        with on.capture() as graph:
            vg.add(x, step, out=x)
        seen = []
        for _ in range(50):
            graph.replay()
            seen.append(vg.add(np.zeros(4), x)[0])
        return seen

    with ThreadPoolExecutor() as pool:
        ones, threes = pool.map(count, (device, other), (1, 3))
    assert (ones, threes) == (list(range(1, 51)), list(range(3, 151, 3)))


def test_a_capture_holds_only_its_own_devices_calls(device, other):
    here, there = vg.zeros(4, device=device), vg.zeros(4, device=other)
    with device.capture() as graph:
        vg.add(here, 1, out=here)
        assert (vg.add(there, 1, out=there).numpy() == 1).all()
    graph.replay()
    graph.replay()
    assert (here.numpy()[0], there.numpy()[0]) == (2, 1)


def test_closing_one_device_leaves_the_other_working(device):
    x = vg.zeros(4, device=device)
    with vg.Device() as brief:
        vg.add(x, vg.add(vg.zeros(4, device=brief), 1).numpy(), out=x)
    assert (x.numpy() == 1).all()


@pytest.mark.parametrize("format", [None, "Q4_K"])
def test_a_view_moves_to_another_device_in_its_own_format(device, other, format):
    values = np.random.default_rng(0).standard_normal((12, 256)).astype(vg.bfloat16)
    here = vg.asarray(vg.quantize(values, format) if format else values, device=device)[3:9].T
    assert here.to_device(device) is here
    for there in (here.to_device(other), vg.asarray(here, device=other)):
        assert (there.device, there.format) == (other, here.format)
        np.testing.assert_array_equal(there.numpy(), here.numpy())
