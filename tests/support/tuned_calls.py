"""The calls behind tests/data/stored/tuning-ca23d69.json. Between them they set every field of every tuning key."""

import numpy as np

import vkgemm as vg


def tuned_calls(device):
    """Each is an operation, its operands and its options."""

    def ones(*shape, dtype=np.float32):
        return vg.ones(shape, dtype, device=device)

    def weights(*shape):
        return vg.asarray(vg.quantize(np.ones(shape), "Q4_0"), device=device)

    x, w, ids = ones(16, 256), weights(64, 256), vg.asarray(np.arange(64).reshape(32, 2) % 2, device=device)
    a, b = ones(16, 256, dtype=np.int8), ones(128, 256, dtype=np.int8)
    q, k, v = (ones(1, *shape, dtype=np.float16) for shape in ((4, 8, 32), (2, 64, 32), (2, 64, 16)))
    return [
        (vg.linear, (x, w), {}),
        (vg.linear, (x, w), {"path": "plain"}),
        (vg.linear, (x, w), {"accumulate": "float16"}),
        (vg.linear, (x, w), {"accumulate": "int32"}),
        (vg.matmul, (ones(16, 64), w), {}),
        (vg.matmul, (ones(256, 16).T, ones(256, 64, dtype=np.float16)), {}),
        (vg.matmul, (ones(3, 16, 256), ones(3, 64, 256).mT), {}),
        (vg.moe_linear, (ones(32, 256), weights(2, 64, 256), ids), {}),
        (vg.scaled_mm, (a, b, ones(16, 2), ones(1, 2)), {}),
        (vg.attention, (q, k, v), {}),
    ]
