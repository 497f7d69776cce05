"""The example model's logits against a float32 reference on the same decoded weights."""

import argparse
import sys
from collections.abc import Sequence

import numpy as np

import vkgemm as vg
from bench.model_reference import Floats, kl_divergence, reference_logits
from examples.llama import cli
from examples.llama.model import Model
from examples.llama.text import printable

MOST_MEAN_KL = 1e-3
QUESTION = "Why is the sky blue, and why are sunsets red?"
ANSWER = (
    "Sunlight is a mixture of all colours. The molecules of the air scatter short waves far more than long ones: "
    "blue light, at about 450 nm, is scattered nearly six times as much as red light, at 700 nm. So blue reaches "
    "your eyes from every part of the sky. At sunset the light crosses much more air, most of the blue is lost on "
    "the way, and what remains is orange and red."
)


def prefill_logits(model: Model, ids: list[int]) -> Floats:
    logits = vg.empty((len(ids), len(model.table)), device=model.device)
    model.reset()
    model.prefill(ids, all_logits=logits)
    return logits.numpy()


def decode_logits(model: Model, ids: list[int], start: int) -> Floats:
    """The logits after each of `ids[start:]`, fed one at a time through the captured graph."""
    model.reset()
    model.prefill(ids[:start])
    rows = []
    for token in ids[start:]:
        model.token.copy_from([token])
        model.step()
        rows.append(model.logits.numpy())
    return np.concatenate(rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.model_accuracy", description=__doc__)
    cli.add_model_arguments(parser)
    try:
        checkpoint, codec = cli.load(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {printable(str(error))}")
    prompt = codec.encode(QUESTION)
    ids = prompt + codec.tokenizer.encode(ANSWER, add_special_tokens=False).ids
    expected = reference_logits(checkpoint, ids)
    model = Model(checkpoint, len(ids))
    print(model.device.caps.name)
    passed = True
    for name, logits in ("prefill", prefill_logits(model, ids)), ("decode", decode_logits(model, ids, len(prompt))):
        rows = expected[-len(logits) :]
        kl, same = kl_divergence(rows, logits), np.sum(rows.argmax(-1) == logits.argmax(-1))
        print(f"{name}: mean KL {kl.mean():.1e}, largest {kl.max():.1e}; same top token at {same} of {len(kl)}")
        passed &= bool(kl.mean() < MOST_MEAN_KL)
    print(f"target, a mean under {MOST_MEAN_KL:.0e}: {'met' if passed else 'MISSED'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
