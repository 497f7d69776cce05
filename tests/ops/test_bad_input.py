"""Each mistake is refused by the name of the operation, before anything is allocated, uploaded or run."""

import numpy as np
import pytest

import vkgemm as vg
from tests.support.views import assert_same, small_integers
from vkgemm._engine.program import Program
from vkgemm._runtime.pool import Pool
from vkgemm._runtime.recorder import Recorder

X, W = small_integers((3, 32)), small_integers((8, 32), np.float16)
Q = vg.quantize(W, "Q8_0")
READ_ONLY = np.broadcast_to(np.float32(0), (3, 8))

# Each takes X and Q on the device.
MISTAKES = [
    (ValueError, "linear: .*looks transposed", lambda x, q: vg.linear(X, W.T)),
    (ValueError, "linear: .*looks transposed", lambda x, q: vg.linear(X, q.T)),
    (ValueError, r"linear: x \(3, 31\) and w \(8, 32\)", lambda x, q: vg.linear(X[:, 1:], Q)),
    (ValueError, "linear: .*matmul takes batches", lambda x, q: vg.linear(X, q[None])),
    (ValueError, "linear: x must be", lambda x, q: vg.linear(1.0, q)),
    (TypeError, "linear: w must be an array", lambda x, q: vg.linear(X, None)),
    (TypeError, "linear: .*real numbers", lambda x, q: vg.linear("x", q)),
    (TypeError, "linear: .*real numbers", lambda x, q: vg.linear(X.astype(complex), q)),
    (TypeError, "linear: .*real numbers", lambda x, q: vg.linear(X, {"weight": W})),
    (TypeError, "linear: cannot read", lambda x, q: vg.linear([[1.0], [1.0, 2.0]], q)),
    (TypeError, "linear: .*mask", lambda x, q: vg.linear(np.ma.masked_less(X, 0), q)),
    (TypeError, "linear: x must be float32.*astype", lambda x, q: vg.linear(X.astype(int), q)),
    (TypeError, "linear: .*cannot be quantized", lambda x, q: vg.linear(Q, x)),
    (ValueError, r"linear: bias must have shape \(8,\)", lambda x, q: vg.linear(X, q, X[0])),
    (ValueError, "linear: residual", lambda x, q: vg.linear(X, q, residual=X)),
    (ValueError, "linear: activation", lambda x, q: vg.linear(X, q, activation="tanh")),
    (ValueError, "linear: activation", lambda x, q: vg.linear(X, q, activation=["relu"])),
    (ValueError, "linear: activation", lambda x, q: vg.linear(X, q, activation=X)),
    (ValueError, "linear: accumulate", lambda x, q: vg.linear(X, q, accumulate=np.float16)),
    (ValueError, "linear: path", lambda x, q: vg.linear(X, q, path="fast")),
    (ValueError, "linear: out has shape", lambda x, q: vg.linear(X, q, out=x)),
    (TypeError, "linear: out is a read-only", lambda x, q: vg.linear(X, q, out=READ_ONLY)),
    (TypeError, "linear: out must be", lambda x, q: vg.linear(X, q, out=[0.0] * 8)),
    (TypeError, "linear: out must be", lambda x, q: vg.linear(X, q, out=np.zeros((3, 8), int))),
    (TypeError, "linear: out must be", lambda x, q: vg.linear(X, q, out=q)),
    (TypeError, "linear: out is float32", lambda x, q: vg.linear(X, q, out=x[:, :8], out_dtype="float16")),
    (TypeError, "linear: out_dtype must be", lambda x, q: vg.linear(X, q, out_dtype=np.int32)),
    (TypeError, "linear: .*cannot hold Q8_0", lambda x, q: vg.linear(X, q, out_dtype="Q8_0")),
    (
        vg.UnsupportedError,
        "linear: no kernel decodes Q8_K",
        lambda x, q: vg.linear(X, vg.from_blocks(np.zeros(292, np.uint8), "Q8_K", (1, 256))),
    ),
    (ValueError, "matmul: .*looks transposed", lambda x, q: vg.matmul(X, q)),
    (ValueError, "matmul: .*do not broadcast", lambda x, q: vg.matmul(x[:, None], np.ones((2, 32, 4)))),
    (ValueError, "matmul: .*an axis", lambda x, q: vg.matmul(x, 2.0)),
    (TypeError, "matmul: only b may be quantized", lambda x, q: vg.matmul(Q, x.T)),
    (TypeError, "explain: .*operation", lambda x, q: vg.explain("linear", x, q)),
    (TypeError, "asarray: .*real numbers", lambda x, q: vg.asarray(None)),
    (ValueError, "asarray: .*32 bits", lambda x, q: vg.asarray([2**31])),
    (TypeError, "asarray: .*cannot hold", lambda x, q: vg.asarray(X, complex)),
    (TypeError, "asarray: .*cannot hold", lambda x, q: vg.asarray(Q, "Q4_0")),
    (TypeError, "asarray: the device does not convert to", lambda x, q: vg.asarray(Q, "float8_e4m3fn")),
    (TypeError, "asarray: the device does not convert to", lambda x, q: vg.asarray(x, "float8_e5m2")),
    (TypeError, "asarray: device must be", lambda x, q: vg.asarray(X, device=0)),
    (TypeError, "asarray: device must be", lambda x, q: vg.asarray(x, device="cuda")),
    (ValueError, "empty: .*negative", lambda x, q: vg.empty((2, -1))),
    (ValueError, "zeros: .*negative", lambda x, q: vg.zeros(-1)),
    (TypeError, "zeros: expected an integer", lambda x, q: vg.zeros((2.0, 3))),
    (TypeError, "zeros: .*cannot hold", lambda x, q: vg.zeros(2, 3)),
    (TypeError, "astype: the device does not convert to", lambda x, q: x.astype("float8_e5m2")),
    (ValueError, "reshape: cannot", lambda x, q: x.reshape(5, -1)),
    (ValueError, "reshape: cannot", lambda x, q: x.reshape(-1, -96)),
    (ValueError, "reshape: .*dequantize", lambda x, q: q.reshape(16, 16)),
    (ValueError, "transpose: .*not an order", lambda x, q: x.transpose(0, 0)),
    (ValueError, "transpose: .*must stay last", lambda x, q: q[None].transpose(1, 0, 2)),
    (ValueError, "copy_from: .*does not broadcast", lambda x, q: x.copy_from(W)),
    (TypeError, "copy_from: .*read-only", lambda x, q: q.copy_from(W)),
    (IndexError, "index 3 is out of bounds", lambda x, q: x[3]),
    (IndexError, "too many indices", lambda x, q: x[0, 0, 0]),
    (TypeError, "index an Array with integers", lambda x, q: x[np.array(1.0)]),
    (IndexError, ".*packed in Q8_0 blocks", lambda x, q: q[:, :16]),
    (IndexError, ".*packed in Q8_0 blocks", lambda x, q: q.T[0]),
    (IndexError, ".*step 1 only", lambda x, q: q[::2]),
]


def forbid_work(patch):
    patch.setattr(vg.default_device(), "_programs", {})  # a new program is work too: its kernels may be checked
    for owner, method in ((Pool, "take"), (Recorder, "dispatch"), (Recorder, "copy"), (Program, "__init__")):
        patch.setattr(owner, method, lambda *_: pytest.fail("the device was put to work"))


@pytest.mark.parametrize(("kind", "message", "mistake"), MISTAKES, ids=[message for _, message, _ in MISTAKES])
def test_mistakes_are_refused_before_any_work(device, monkeypatch, kind, message, mistake):
    x, q = vg.asarray(X, device=device), vg.asarray(Q, device=device)
    with monkeypatch.context() as patch:
        forbid_work(patch)
        with pytest.raises(kind, match=f"^{message}"):
            mistake(x, q)
    assert_same(x, X)


def test_quantized_weights_are_not_copied_into_float8(device, monkeypatch):
    target = vg.empty(Q.shape, "float8_e5m2", device=device)
    forbid_work(monkeypatch)
    with pytest.raises(TypeError, match=r"^copy_from: the device does not convert to"):
        target.copy_from(Q)


def test_arrays_of_two_devices_do_not_mix(device):
    with vg.Device() as other:
        x, w = vg.asarray(X, device=device), vg.asarray(X, device=other)
        for name, mistake in {
            "linear": lambda: vg.linear(x, w),
            "copy_from": lambda: x.copy_from(w),
        }.items():
            with pytest.raises(ValueError, match=f"^{name}: .*different devices"):
                mistake()
