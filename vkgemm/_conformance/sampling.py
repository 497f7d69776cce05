"""`sample`: which tokens it can draw, how often, and that a seed repeats them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import vkgemm as vg
from vkgemm._conformance.case import Case, generator
from vkgemm._conformance.expect import F32, FLOATS, expect, expect_equal
from vkgemm._conformance.layouts import LAYOUTS, upload
from vkgemm._conformance.products import normal
from vkgemm._oracle import small as reference

_DRAWS = 2048
_MOST_DEVIATIONS = 5
_PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": -0.7}
_OPTIONS: dict[str, dict[str, Any]] = {
    "plain": {},
    "cold": {"temperature": 0.3},
    "top-k": {"top_k": 7, "temperature": 5},
    "top-k-past-the-finite": {"top_k": 39, "temperature": 5},
    "top-p": {"top_p": 0.6, "temperature": 2},
    "top-p-of-nothing": {"top_p": 0},
    "min-p": {"min_p": 0.2, "temperature": 2},
    "penalties": {"history": [3, 3, 3, 4, 9, -1, 1 << 20, 40], **_PENALTIES},
    "every-option": {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "temperature": 3, "history": [1, 2, 2], **_PENALTIES},
}


def cases() -> Iterator[Case]:
    for name, options in _OPTIONS.items():
        yield Case("sample", "F32", name, functools.partial(_odds, "F32", 41, options))
    for format in FLOATS:
        for name in ("top-k", "every-option"):
            run = functools.partial(_odds, format, 128_259, _OPTIONS[name])
            yield Case("sample", format, f"{name}-long", run, large=True)
        yield Case("sample", format, "close-logits", functools.partial(_close_logits, format), rare=format != "F32")
    yield Case("sample", "F32", "every-option-in-segments", _in_segments)
    yield Case("sample", "F32", "plain-long", functools.partial(_odds, "F32", 128_256, {}), large=True)
    yield Case("sample", "F32", "best-of-a-long-row", _best_of_a_long_row)
    yield Case("sample", "F32", "each-row-its-own", _each_row)
    yield Case("sample", "F32", "extremes", _extremes)


def _repeated(device: vg.Device, row: Any, count: int) -> vg.Array:
    array = vg.asarray(row, device=device)
    return array._view(array._layout.broadcast((count, len(row))))


def _odds(format: str, words: int, options: dict[str, Any], device: vg.Device) -> float:
    logits = normal(generator("odds"), (words,)).astype(FLOATS[format])
    logits[10:14], logits[20] = -np.inf, logits.max()
    odds = reference.sampling_odds(logits, **options)
    given = options | ({"history": np.tile(options["history"], (_DRAWS, 1))} if "history" in options else {})
    tokens = vg.sample(_repeated(device, logits, _DRAWS), seed=1, **given).numpy()
    expect(odds[tokens].all(), "it drew a token that the options rule out")
    # By rank, in about 40 classes, so that each is drawn often enough.
    classes = np.argsort(np.argsort(-odds)) * 41 // max(int(np.count_nonzero(odds)), 41)
    chances = np.bincount(classes, odds)
    surplus = np.bincount(classes[tokens], minlength=len(chances)) - _DRAWS * chances
    deviations = float(np.abs(surplus / np.sqrt(_DRAWS * chances * (1 - chances) + 1)).max())
    expect(deviations < _MOST_DEVIATIONS, f"a token's count is {deviations:.1f} standard deviations off")
    return 0.0


def _long_row(device: vg.Device) -> int:
    """So long that only the segments whose tops can matter are read."""
    return 2501 if device.caps.kind == "cpu" else 40_001


def _in_segments(device: vg.Device) -> float:
    return _odds("F32", _long_row(device), _OPTIONS["every-option"] | {"temperature": 0.5}, device)


def _close_logits(format: str, device: vg.Device) -> float:
    """Neighbouring floats, of both signs, so that the cut needs every bit."""
    dtype = FLOATS[format]
    for middle in (2.5, -2.5):
        bits = np.array(middle, dtype).view(f"u{dtype.itemsize}")
        logits = (bits + generator("close").permutation(50).astype(bits.dtype)).view(dtype)
        rows = _repeated(device, logits, 256)
        drawn = np.unique(vg.sample(rows, top_k=5, temperature=100, seed=2).numpy())
        expect_equal(drawn, np.sort(np.argsort(logits.astype(F32))[-5:]).astype(np.int32), "the tokens drawn")
    return 0.0


def _best_of_a_long_row(device: vg.Device) -> float:
    """The tops of the second row's segments all tie."""
    logits = normal(generator("long"), (3, _long_row(device)))
    logits[0, [-1, 70, 71]], logits[1, 3::64], logits[2, 900:] = 9, 8, -np.inf
    logits[1, [67, 131]] = 9
    for row, k in zip(logits, (6, 2, 5), strict=True):
        rows = _repeated(device, row, 96)
        drawn = np.unique(vg.sample(rows, top_k=k, temperature=100, seed=3).numpy())
        expect_equal(drawn, np.sort(np.argsort(row)[-k:]).astype(np.int32), "the tokens drawn")
    return expect_equal(vg.sample(upload(device, logits), temperature=0).numpy(), logits.argmax(1).astype(np.int32))


def _each_row(device: vg.Device) -> float:
    rng, rows = generator("rows"), 6
    logits, history = normal(rng, (rows, 3000)), rng.integers(3000, size=(rows, 2000))
    options = {"temperature": np.arange(rows) / 2, "top_k": rng.integers(9, size=rows) * 9, "history": history}
    options |= {name: rng.random(rows) for name in ("top_p", "min_p", *_PENALTIES)}
    options |= {"seed": rng.integers(2**63, size=rows), "step": np.arange(rows)}
    together = vg.sample(upload(device, logits, LAYOUTS["stepped"]), **options).numpy()
    for row in range(rows):
        own = {name: each[[row, row]] for name, each in options.items()}
        alone = vg.sample(vg.asarray(logits[[row, row]], device=device), **own)
        expect_equal(alone.numpy(), together[[row, row]], "a row's draw in another batch")
    given = vg.asarray(logits, device=device)
    first, again, *others = (vg.sample(given, seed=a, step=b).numpy() for a, b in ((1, 0), (1, 0), (1, 1), (2, 0)))
    expect(all((first != each).sum() > rows - 2 for each in others), "another seed or step drew the same")
    return expect_equal(again, first, "the same seed's draw")


def _extremes(device: vg.Device) -> float:
    inf, nan = np.inf, np.nan
    logits = np.array([[0, nan, 9], [-inf] * 3, [1, inf, inf], [-3e38, 3e38, 0], [-inf, -inf, -3e38]], F32)
    for options in ({}, {"temperature": 0}, {"temperature": 1e-20, "top_k": 2, "top_p": 0.5, "min_p": 1}):
        tokens = vg.sample(vg.asarray(logits, device=device), **options).numpy()
        expect_equal(tokens, np.array([-1, -1, 1, 1, 2], np.int32))
    return 0.0
