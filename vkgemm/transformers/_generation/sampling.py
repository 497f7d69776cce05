"""Each request's sampling options, and the draw for a whole step."""

import zlib
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

import vkgemm as vg
from vkgemm._backend import checked_option, next_power_of_two
from vkgemm.transformers._compat.batching import RequestState, fork_of, prompt_length_of

Options = Mapping[str, object]

_DRAWING = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
NEUTRAL: dict[str, object] = {**_DRAWING, **_PENALTIES}


def options_in(settings: Options) -> dict[str, object]:
    """The sampling options among a generation config's fields."""
    given = {name: settings[name] for name in NEUTRAL if settings.get(name) is not None}
    return given if settings.get("do_sample") else given | {"temperature": 0.0}


class Sampler:
    """It takes the place of the manager's logits processors."""

    tensors_required = 0

    def __init__(self, defaults: Options, seed: int | None, suppressed: Sequence[int] = ()) -> None:
        self._suppressed = list(suppressed)  # tokens that are never drawn
        self._allowed: vg.Array | None = None
        self._defaults = NEUTRAL | dict(defaults)
        self.check_kwargs(self._defaults)
        self._seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
        self._last_rows: list[tuple[str, Options]] = []
        self._on_device: dict[str, vg.Array] = {}

    def fill_defaults(self, _: object) -> None:
        """It has no rows among the manager's tensors."""

    def check_kwargs(self, options: Options) -> None:
        for name, value in options.items():
            if name not in (*NEUTRAL, "seed"):
                raise ValueError(f"batched generation on vk has no option {name!r}; it has seed, {', '.join(NEUTRAL)}")
            if checked_option(name, value).ndim:
                raise ValueError(f"{name} must be one number, not {value!r}")

    def draw(
        self,
        states: Sequence[RequestState],
        newest: Mapping[str, int],
        logits: vg.Array,
        lengths: vg.Array,
        out: vg.Array | None = None,
    ) -> vg.Array:
        """A request's draws depend on its seed and its length, and so not on the others in the step.

        `newest` has, by request, any token that its state does not hold yet.
        """
        rows: list[tuple[str, Options]] = [(each.request_id, each.logit_processor_kwargs) for each in states]
        padding = len(logits) - len(rows)
        if rows != self._last_rows or len(logits) != len(self._on_device["seed"]):
            options = [self._options_of(*each) for each in rows] + [NEUTRAL | {"temperature": 0, "seed": 0}] * padding
            penalties = [name for name, neutral in _PENALTIES.items() if any(each[name] != neutral for each in options)]
            columns = {name: checked_option(name, [each[name] for each in options]) for name in (*_DRAWING, *penalties)}
            columns["seed"] = np.array([checked_option("seed", each["seed"]) for each in options])
            self._on_device = {name: vg.asarray(each, device=logits.device) for name, each in columns.items()}
            self._last_rows = rows
        if self._suppressed:
            if self._allowed is None:
                self._allowed = vg.asarray(~np.isin(range(logits.shape[1]), self._suppressed), device=logits.device)
            logits = vg.where(self._allowed, logits, -np.inf)
        history = self._history(states, newest, len(logits)) if self._on_device.keys() & _PENALTIES else None
        tokens: vg.Array = vg.sample(logits, step=lengths, history=history, out=out, **self._on_device)
        return tokens

    def _options_of(self, request_id: str, given: Options) -> dict[str, object]:
        options = {"seed": zlib.crc32(request_id.encode(), self._seed % 2**32), **self._defaults, **given}
        if "seed" in given and (fork := fork_of(request_id)):
            options["seed"] = cast(int, given["seed"]) ^ zlib.crc32(fork.encode())
        return options

    def _history(self, states: Sequence[RequestState], newest: Mapping[str, int], rows: int) -> NDArray[np.int32]:
        """A repetition penalty counts the prompt, as in transformers. OpenAI's two, without it, do not."""
        seen = []
        for each in states:
            tokens, options = each.initial_tokens + each.generated_tokens, self._defaults | each.logit_processor_kwargs
            tokens += [newest[each.request_id]] if each.request_id in newest else []
            seen.append(tokens[prompt_length_of(each) :] if options["repetition_penalty"] == 1 else tokens)
        history = np.full((rows, next_power_of_two(max(map(len, seen)))), -1, np.int32)
        for row, tokens in zip(history, seen, strict=False):
            row[: len(tokens)] = tokens
        return history
