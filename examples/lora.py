"""Train a LoRA adapter on a Q4_K layer of SmolLM2, through a second quantized layer. Neither is ever expanded."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import vkgemm as vg

EXCERPT = Path(__file__).resolve().parent.parent / "tests/data/smollm2-excerpt.gguf"
ADAPTED, FOLLOWING = "blk.10.ffn_down", "blk.11.attn_v"
RANK = 8


def train(steps: int) -> Iterator[float]:
    """Yield the mean squared error before each step."""
    model, rng = vg.load_gguf(EXCERPT), np.random.default_rng(0)
    x, w = vg.asarray(model[f"{ADAPTED}.input"]), vg.asarray(model[f"{ADAPTED}.weight"])
    w_next = vg.asarray(model[f"{FOLLOWING}.weight"])
    n, k = w.shape

    # The task is to imitate a model whose first layer differs by a hidden change of rank 2.
    change = rng.normal(0, 0.1, (n, 2)) @ rng.normal(0, 0.1, (2, k))
    target = vg.linear(vg.linear(x, w, residual=vg.linear(x, change)), w_next).numpy()
    minus_target = vg.asarray(-target)

    # The layer becomes w + b @ a. With b at zero, training starts from the base model.
    a, b = vg.asarray(rng.normal(0, k**-0.5, (RANK, k))), vg.zeros((n, RANK))
    moments = [(vg.zeros(p.shape), vg.zeros(p.shape)) for p in (a, b)]
    step = vg.zeros(1, np.int32)  # on the device, so that one graph serves every step

    with x.device.capture() as graph:
        low = vg.linear(x, a)
        hidden = vg.linear(x, w, residual=vg.linear(low, b))
        error = vg.linear(hidden, w_next, residual=minus_target)  # also the gradient of half its summed square

        d_hidden = vg.matmul(error, w_next)  # the input gradient, straight through the quantized weights
        gradients = vg.matmul(vg.matmul(d_hidden, b).T, x), vg.matmul(d_hidden.T, low)

        vg.add(step, 1, out=step)
        for params, grads, (m, v) in zip((a, b), gradients, moments, strict=True):
            vg.adamw_step(params, grads, m, v, step=step, lr=5e-3)

    for _ in range(steps):
        graph.replay()
        yield float(np.mean(error.numpy() ** 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    for step, loss in enumerate(train(steps), 1):
        if step in (1, steps) or step % 10 == 0:
            print(f"step {step:4}  loss {loss:.5f}")


if __name__ == "__main__":
    try:
        main()
    except vg.NoDeviceError as problem:
        sys.exit(str(problem))
