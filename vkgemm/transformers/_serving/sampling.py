"""Each request's sampling options, and the draw for a whole step."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._backend import ceil_div, checked_option, next_power_of_two, read_later
from vkgemm.transformers._serving.sequence import Grammars, Sequence

MOST_LOGPROBS = 20
_DRAWING: dict[str, float] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
NEUTRAL = _DRAWING | _PENALTIES
_PADDING = NEUTRAL | {"temperature": 0, "seed": 0}
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)  # by a mask's byte

Rows = Mapping[int, Sequence]  # those of a step's logits that give a token


class Drawn(NamedTuple):
    token: int  # -1 for logits with NaN
    logprobs: list[tuple[int, float]] | None


def options_in(settings: object) -> dict[str, float]:
    """The sampling options among the fields of a generation config."""
    return {name: each for name in NEUTRAL if (each := getattr(settings, name, None)) is not None}


def check_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name not in (*NEUTRAL, "seed"):
            raise ValueError(f"batched generation on vk has no option {name!r}; it has seed, {', '.join(NEUTRAL)}")
        if checked_option(name, value).ndim:
            raise ValueError(f"{name} must be one number, not {value!r}")


def depends_on_answer(sequence: Sequence) -> bool:
    """Whether a draw needs more of the tokens so far than the logits tell."""
    options = sequence.request.options
    return bool(sequence.matcher) or any(options.get(name, neutral) != neutral for name, neutral in _PENALTIES.items())


class Sampler:
    def __init__(self, grammars: Grammars | None = None) -> None:
        self._grammars = grammars
        self._biases: vg.Array | None = None  # `_BIASES` on the device, from the first grammar on
        self._last: tuple[Rows, int] | None = None
        self._options: dict[str, vg.Array] = {}

    def draw(
        self, rows: Rows, logits: vg.Array, lengths: vg.Array, out: vg.Array | None = None
    ) -> Callable[[], dict[int, Drawn]]:
        """Gives what waits for the tokens. A draw depends on a seed and a length, and so not on the other rows."""
        scores = self._masked(rows, _biased(rows, logits))
        options = self._options_of(rows, logits)
        history = _history(rows, len(logits)) if "repetition_penalty" in options else None
        tokens: vg.Array = vg.sample(scores, step=lengths, history=history, out=out, **options)
        wanted = {row: count for row, each in rows.items() if (count := each.request.logprobs) is not None}
        reads = [read_later(each) for each in (tokens, *(_logprobs(logits, tokens) if wanted else ()))]

        def read() -> dict[int, Drawn]:
            drawn, *listed = (each().tolist() for each in reads)
            odds = {
                row: list(zip(*(each[row][: 1 + count] for each in listed), strict=True))
                for row, count in wanted.items()
            }
            return {row: Drawn(drawn[row], odds.get(row)) for row in rows}

        return read

    def _masked(self, rows: Rows, scores: vg.Array) -> vg.Array:
        """A grammar's mask crosses the bus as one bit for each token."""
        matchers = {row: each.matcher for row, each in rows.items() if each.matcher}
        if not (matchers and self._grammars):
            return scores
        if self._biases is None:
            self._biases = vg.asarray(_BIASES, device=scores.device)
        count, words = scores.shape
        masks = np.full((count, ceil_div(words, 8)), 0xFF, np.uint8)
        allowed = self._grammars.masks_of(list(matchers.values()))[:, : masks.shape[1]]
        masks[list(matchers), : allowed.shape[1]], masks[list(matchers), allowed.shape[1] :] = allowed, 0
        masked: vg.Array = scores + self._biases[vg.asarray(masks, device=scores.device)].reshape(count, -1)[:, :words]
        return masked

    def _options_of(self, rows: Rows, logits: vg.Array) -> dict[str, vg.Array]:
        if self._last != (rows, len(logits)):
            given = [
                NEUTRAL | dict(rows[row].request.options) if row in rows else _PADDING for row in range(len(logits))
            ]
            repeats = ["repetition_penalty"] * any(each["repetition_penalty"] != 1 for each in given)
            columns = {name: checked_option(name, [each[name] for each in given]) for name in (*_DRAWING, *repeats)}
            columns["seed"] = np.array([checked_option("seed", each["seed"]) for each in given])
            self._options = {name: vg.asarray(each, device=logits.device) for name, each in columns.items()}
            self._last = rows, len(logits)
        return self._options


def _bias_of(sequence: Sequence) -> Mapping[int, float]:
    """OpenAI's penalties count only the answer, and a repetition penalty the prompt too. So these two are a bias."""
    options, bias = sequence.request.options, sequence.request.bias
    frequency, presence = options.get("frequency_penalty", 0), options.get("presence_penalty", 0)
    if not (frequency or presence):
        return bias
    return {
        **bias,
        **{token: bias.get(token, 0) - count * frequency - presence for token, count in sequence.counts.items()},
    }


def _biased(rows: Rows, logits: vg.Array) -> vg.Array:
    biases = {row: bias for row, each in rows.items() if (bias := _bias_of(each))}
    if not biases:
        return logits
    words, total = logits.shape[1], sum(map(len, biases.values()))
    places = np.full(next_power_of_two(total), logits.size, np.int32)  # the padding is out of range, and so dropped
    amounts = np.zeros(len(places), np.float32)
    places[:total] = np.concatenate([np.fromiter(bias, int) + row * words for row, bias in biases.items()])
    amounts[:total] = np.concatenate([np.fromiter(bias.values(), float) for bias in biases.values()])
    scores, at = logits.astype(np.float32).reshape(-1), vg.asarray(places, device=logits.device)
    scores[at] = scores[at] + vg.asarray(amounts, device=logits.device)
    return scores.reshape(logits.shape)


def _history(rows: Rows, count: int) -> NDArray[np.int32]:
    seen = {row: each.tokens for row, each in rows.items() if each.request.options.get("repetition_penalty", 1) != 1}
    history = np.full((count, next_power_of_two(max(map(len, seen.values())))), -1, np.int32)
    for row, tokens in seen.items():
        history[row, : len(tokens)] = tokens
    return history


def _logprobs(logits: vg.Array, tokens: vg.Array) -> tuple[vg.Array, vg.Array]:
    """The drawn token and the likeliest, with the model's own odds of each, before any option."""
    likeliest = vg.topk_softmax(logits, min(MOST_LOGPROBS, logits.shape[1]))[1]
    ids = vg.concatenate([tokens[:, None], likeliest], 1)
    return ids, vg.take_along_axis(vg.log_softmax(logits.astype(np.float32)), ids, 1)
