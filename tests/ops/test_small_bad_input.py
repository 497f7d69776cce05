"""Mistakes with the small operations and `adamw_step` are refused by name, before any work on the device."""

import numpy as np
import pytest

import vkgemm as vg
from tests.ops.test_bad_input import forbid_work
from tests.support.views import assert_same, small_integers

X, IDS = small_integers((3, 32)), np.arange(3)
Q = vg.quantize(X, "Q8_0")
READ_ONLY = np.broadcast_to(np.float32(0), X.shape)


def adamw(x, **changes):
    vg.adamw_step(**{"params": x, "grads": X, "m": X.copy(), "v": X.copy(), "step": 1, "lr": 0.1, **changes})


# Each takes X on the device.
MISTAKES = [
    (ValueError, r"rms_norm: residual \(2, 32\)", lambda x: vg.rms_norm(x, X[0], residual=X[1:])),
    (ValueError, r"rotate: cos \(32,\) and sin \(16,\)", lambda x: vg.rotate(x, X[0], X[0, :16])),
    (
        ValueError,
        "rotate: 32 of d = 32 elements cannot turn by 8",
        lambda x: vg.rotate(x, *[X[0, :8]] * 2, rotary_dim=32),
    ),
    (ValueError, "rotate: a norm must have shape", lambda x: vg.rotate(x, X, X, norm=X)),
    (vg.UnsupportedError, "rotate: .*one of 16, not 32 and 8", lambda x: vg.rotate(x, X[:, :8], X[:, :8])),
    (ValueError, "moe_route: scoring", lambda x: vg.moe_route(x, 2, scoring="tanh")),
    (ValueError, "moe_route: 32 experts do not make 5", lambda x: vg.moe_route(x, 2, groups=5)),
    (ValueError, "moe_route: k = 9 is more than the 8", lambda x: vg.moe_route(x, 9, groups=4, top_groups=1)),
    (ValueError, "moe_route: top_groups must be at most 1", lambda x: vg.moe_route(x, 2, top_groups=2)),
    (ValueError, "moe_route: eps .*needs normalize", lambda x: vg.moe_route(x, 2, normalize=False, eps=1e-6)),
    (ValueError, r"moe_route: .*bias \[experts\]", lambda x: vg.moe_route(x, 2, bias=X)),
    (ValueError, r"moe_route: .*expert_scales \[experts\]", lambda x: vg.moe_route(x, 2, expert_scales=X)),
    (vg.UnsupportedError, "moe_route: .*at most 1024", lambda x: vg.moe_route(np.zeros(1025), 2)),
    (ValueError, r"moe_linear: bias must have shape \(1, 3\)", lambda x: vg.moe_linear(x, X[None], [[0]] * 3, bias=X)),
    (ValueError, "moe_linear: residual .*needs weights", lambda x: vg.moe_linear(x, X[None], [[0]] * 3, residual=X)),
    (ValueError, "linear: gate_activation must be", lambda x: vg.linear(x, X, gate=X, gate_activation="relu")),
    (ValueError, "linear: gate_activation needs a gate", lambda x: vg.linear(x, X, gate_activation="sigmoid")),
    (TypeError, "rms_norm: weight must be an array", lambda x: vg.rms_norm(x, None)),
    (TypeError, "rms_norm: x must be float32", lambda x: vg.rms_norm(X.astype(int), x)),
    (TypeError, "rms_norm: weight must be float32", lambda x: vg.rms_norm(x, Q)),
    (ValueError, r"rms_norm: .*weight \(31,\)", lambda x: vg.rms_norm(x, X[0, 1:])),
    (ValueError, r"rms_norm: .*weight \(3, 32\)", lambda x: vg.rms_norm(x[0], X)),
    (ValueError, r"rms_norm: x \(\)", lambda x: vg.rms_norm(x[0, 0], x[0, 0])),
    (ValueError, "rms_norm: eps .*-1", lambda x: vg.rms_norm(x, X, -1.0)),
    (ValueError, "rms_norm: eps .*nan", lambda x: vg.rms_norm(x, X, np.nan)),
    (TypeError, "rms_norm: eps must be a number", lambda x: vg.rms_norm(x, X, "1e-5")),
    (ValueError, "rms_norm: out has shape", lambda x: vg.rms_norm(x, X, out=x[1:])),
    (TypeError, "rms_norm: out is a read-only", lambda x: vg.rms_norm(x, X, out=READ_ONLY)),
    (TypeError, "rms_norm: out_dtype must be", lambda x: vg.rms_norm(x, X, out_dtype=np.int32)),
    (ValueError, "rope: .*even d", lambda x: vg.rope(x[:, 1:], IDS)),
    (ValueError, r"rope: x \(32,\)", lambda x: vg.rope(x[0], IDS)),
    (TypeError, "rope: positions must be int", lambda x: vg.rope(x, IDS * 1.0)),
    (ValueError, r"rope: .*not \(2,\)", lambda x: vg.rope(x, IDS[1:])),
    (ValueError, r"rope: .*not \(1,\)", lambda x: vg.rope(x, IDS[:1])),
    (ValueError, "rope: .*1 for heads", lambda x: vg.rope(x.reshape(3, 4, 8), IDS)),
    (ValueError, "rope: .*32 bits", lambda x: vg.rope(x, IDS + 2**31)),
    (ValueError, "rope: style", lambda x: vg.rope(x, IDS, style="gptj")),
    (ValueError, r"rope: style .*\['neox'\]", lambda x: vg.rope(x, IDS, style=["neox"])),
    (ValueError, "rope: base", lambda x: vg.rope(x, IDS, base=0)),
    (ValueError, r"rope: factors must have shape \(16,\)", lambda x: vg.rope(x, IDS, factors=X[0])),
    (ValueError, "swiglu: .*do not broadcast", lambda x: vg.swiglu(x, X.T)),
    (TypeError, "swiglu: up must be float32", lambda x: vg.swiglu(x, X.astype(int))),
    (TypeError, "swiglu: out is float32", lambda x: vg.swiglu(x, x, out=x, out_dtype="float16")),
    (ValueError, "add: .*do not broadcast", lambda x: vg.add(x, X[1:])),
    (ValueError, "add: out has shape", lambda x: vg.add(x[0], x, out=x[0])),
    (TypeError, "add: to int32 only", lambda x: vg.add(IDS, 2**31)),
    (TypeError, "add: out must be int32", lambda x: vg.add(IDS, 1, out=x[:, 0])),
    (TypeError, "add: .*real numbers", lambda x: vg.add(x, "1")),
    (ValueError, r"embedding: .*0\.\.2", lambda x: vg.embedding(x, [0, 3])),
    (ValueError, "embedding: ids", lambda x: vg.embedding(Q, -1)),
    (TypeError, "embedding: ids must be int", lambda x: vg.embedding(x, [1.0])),
    (ValueError, r"embedding: w \(32,\)", lambda x: vg.embedding(x[0], IDS)),
    (ValueError, r"embedding: .*drop the \.T", lambda x: vg.embedding(Q.T, IDS)),
    (ValueError, "embedding: out has shape", lambda x: vg.embedding(Q, IDS[1:], out=x)),
    (ValueError, "argmax: .*not empty", lambda x: vg.argmax(x[:, :0])),
    (ValueError, r"argmax: x \(\)", lambda x: vg.argmax(x[0, 0])),
    (TypeError, "argmax: out must be int32", lambda x: vg.argmax(X, out=x[:, 0])),
    (ValueError, "topk_softmax: k must be at least 1, not 0$", lambda x: vg.topk_softmax(x, 0)),
    (ValueError, "topk_softmax: .*at least k = 33", lambda x: vg.topk_softmax(x, 33)),
    (TypeError, "topk_softmax: k must be an integer", lambda x: vg.topk_softmax(x, 2.0)),
    (vg.UnsupportedError, "topk_softmax: k is at most 256", lambda x: vg.topk_softmax(np.zeros(300), 257)),
    (TypeError, "topk_softmax: out must be a pair", lambda x: vg.topk_softmax(X, 2, out=x[:, :2])),
    (ValueError, "topk_softmax: .*int32 ids", lambda x: vg.topk_softmax(X, 2, out=(x[:, :2], x[:, 2:4]))),
    (TypeError, "concatenate: weights must be", lambda x: vg.concatenate([])),
    (TypeError, "concatenate: .*Q4_0, Q8_0", lambda x: vg.concatenate([Q, vg.quantize(X, "Q4_0")])),
    (TypeError, "concatenate: .*Q8_0, float32", lambda x: vg.concatenate([Q, X])),
    (ValueError, "concatenate: .*differ only in n", lambda x: vg.concatenate([X, X[:, 1:]])),
    (ValueError, r"concatenate: .*drop the \.T", lambda x: vg.concatenate([Q.T, Q.T])),
    (TypeError, "adamw_step: params must be float32 or bfloat16", lambda x: adamw(X.astype(np.float16))),
    (TypeError, "adamw_step: grads must be float32 or bfloat16", lambda x: adamw(x, grads=Q)),
    (TypeError, "adamw_step: m must be float32", lambda x: adamw(x, m=X.astype(np.float16))),
    (TypeError, "adamw_step: v is updated in place", lambda x: adamw(x, v=READ_ONLY)),
    (TypeError, "adamw_step: params is updated in place", lambda x: adamw(X.tolist())),
    (ValueError, r"adamw_step: grads \(32,\)", lambda x: adamw(x, grads=X[0])),
    (ValueError, "adamw_step: m and v overlap", lambda x: adamw(X.copy(), m=x, v=x)),
    (ValueError, "adamw_step: params and grads overlap", lambda x: adamw(x, grads=x[::-1])),
    (ValueError, r"adamw_step: step must be at least 1", lambda x: adamw(x, step=0)),
    (TypeError, "adamw_step: step must be an integer", lambda x: adamw(x, step=1.0)),
    (TypeError, "adamw_step: step must be int32", lambda x: adamw(X.copy(), step=x[0, :1])),
    (ValueError, "adamw_step: lr", lambda x: adamw(x, lr=-0.1)),
    (ValueError, "adamw_step: each beta", lambda x: adamw(x, betas=(0.9, 1.0))),
    (TypeError, "adamw_step: betas must be a pair", lambda x: adamw(x, betas=0.9)),
    (ValueError, "adamw_step: eps", lambda x: adamw(x, eps=np.inf)),
    (ValueError, "adamw_step: weight_decay", lambda x: adamw(x, weight_decay=np.nan)),
    (ValueError, "adamw_step: seed", lambda x: adamw(x, seed=-1)),
]


@pytest.mark.parametrize(("kind", "message", "mistake"), MISTAKES, ids=[message for _, message, _ in MISTAKES])
def test_mistakes_are_refused_before_any_work(device, monkeypatch, kind, message, mistake):
    x = vg.asarray(X, device=device)
    with monkeypatch.context() as patch:
        forbid_work(patch)
        with pytest.raises(kind, match=f"^{message}"):
            mistake(x)
    assert_same(x, X)


HOST_ARRAYS = {
    "rms_norm": lambda x: vg.rms_norm(x, X[0]),
    "rope": lambda x: vg.rope(x, [0, 1, 2]),
    "embedding": lambda x: vg.embedding(x, 1),
    "argmax": lambda x: vg.argmax(x, out=np.empty(3, np.int32)),
    "topk_softmax": lambda x: vg.topk_softmax(x, 32, out=(X.copy(), X.astype(np.int32))),
    "adamw_step": adamw,
}


@pytest.mark.parametrize("call", HOST_ARRAYS.values(), ids=HOST_ARRAYS)
def test_host_arrays_are_refused_during_capture(device, call):
    x = vg.asarray(X, device=device)
    with pytest.raises(vg.VkgemmError, match=r"during capture.*asarray"), device.capture():
        call(x)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"norm": np.ones(31)}, ValueError, r"norm must have shape \(32,\)"),
        ({"gate": np.ones((1, 32))}, ValueError, "gate must have x's shape"),
        ({"norm": np.ones(32), "gate": np.ones((2, 32))}, ValueError, "not both"),
        ({"norm": np.ones(32, np.int32)}, TypeError, "norm must be float32"),
        ({"norm": np.ones(32), "norm_eps": -1}, ValueError, "norm_eps"),
    ],
)
def test_linear_refuses_a_bad_prologue(device, keywords, kind, message):
    with pytest.raises(kind, match=f"linear: .*{message}"):
        vg.linear(np.ones((2, 32)), np.ones((4, 32)), **keywords)


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"rope_style": "neox"}, ValueError, "need a rope_base"),
        ({"rope_base": 0}, ValueError, "rope_base must be at least 1"),
        ({"rope_base": 1e4, "rope_factors": np.ones(3)}, ValueError, "factors must have shape"),
        ({"rope_base": 1e4, "rope_style": "neox"}, vg.UnsupportedError, "multiple of 16"),
    ],
)
def test_append_refuses_a_bad_rope(device, keywords, kind, message):
    with pytest.raises(kind, match=message):
        vg.KVCache(1, 1, 4, 8).append(*np.ones((2, 1, 1, 1, 8)), **keywords)
