"""Times drafts through `load` and `generate`, with their acceptance scripted: `python -m bench.drafts`."""

import argparse
import gc
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast
from unittest import mock

import torch
from transformers import PreTrainedModel

from bench.synthetic_files import MODELS, write_file
from bench.torch_models import seconds_of, warm_up
from bench.whole_models import SHORT_PROMPT, VK, median_seconds, random_prompts, rounded
from vkgemm.transformers import load
from vkgemm.transformers._generation.drafts.drafter import Drafter
from vkgemm.transformers._generation.drafts.drafts import Drafts
from vkgemm.transformers._generation.drafts.policy import Policy
from vkgemm.transformers._generation.generate import Generate
from vkgemm.transformers._generation.model_steps import ModelSteps
from vkgemm.transformers._loading.processors import tokenizer_in

FORMAT_VERSION = 1
NEW_TOKENS, FEW_TOKENS, ACCEPTED = 256, 24, 0.7
WITH_HEAD, REAL_MODEL = "qwen3.5-9b", "HuggingFaceTB/SmolLM2-135M-Instruct"
# On an H100, but for the last.
TARGETS = {
    "llama3-8b": {"waited_step_of_4": 1.2, "step_of_4": 1.2, "never_accepted": 0.97},
    "qwen3-30b-a3b": {"waited_step_of_4": 1.5, "step_of_4": 1.5, "never_accepted": 0.97},
    WITH_HEAD: {"waited_step_of_4": 1.2, "step_of_4": 1.2, "never_accepted": 0.97, "often_accepted": 1.5},
    "page": {"steps_a_token": 0.5},
}
UPPER_BOUNDS = ("waited_step_of_4", "step_of_4", "steps_a_token")
PAGE = (
    "The ferry leaves the north pier at seven on Monday, and calls at two islands before noon. Passengers with "
    "bicycles should come twenty minutes early, because the ramp closes first. Tickets are sold in the blue hut "
    "beside the lifeboat station, and children under five travel free. If the wind is strong on Monday, the captain "
    "may miss the second island, and the office will then post a notice by the harbour gate."
)
EDIT = f"Repeat this text word for word, but write Friday in place of Monday.\n\n{PAGE}"


class FromScript(Drafter):
    """The model always says token 0. A head does its work, and then the script takes the place of its drafts."""

    def __init__(self, tokens: list[int], script: torch.Tensor, head: Drafter | None) -> None:
        super().__init__(tokens)
        self._script, self._head = script, head
        if head:
            self.hidden, self.token_cost = head.hidden, head.token_cost

    def extend(self, tokens: Sequence[int]) -> None:
        if self._head:
            self._head.extend(tokens)  # the two share their tokens
        else:
            super().extend(tokens)

    def draft(self, count: int, like: torch.Tensor) -> torch.Tensor:
        if self._head:
            self._head.draft(count, like)
        return self._script[:, len(self.tokens) :][:, :count]


@dataclass
class Scripted(Drafts):
    script: torch.Tensor = field(kw_only=True)  # `[1, places]`

    def drafter_for(self, model: PreTrainedModel, tokens: list[int]) -> Drafter:
        return FromScript(tokens, self.script, super().drafter_for(model, tokens) if self.helper else None)


class AlwaysThree(Policy):
    def count(self, situation: Hashable, token_cost: float, must_try: bool) -> int:
        return 3


def _waited_seconds(model: PreTrainedModel, tokens: int, steps: int) -> float:
    """Of so many calls of the model on one cache, each waited for."""
    prompt, ids = random_prompts(SHORT_PROMPT)["input_ids"], random_prompts(tokens)["input_ids"]

    @torch.no_grad()
    def call() -> float:
        cache = model(prompt).cache
        return statistics.median(seconds_of(partial(model, ids, cache=cache), VK) for _ in range(steps))

    warm_up(call, VK)
    return call()


def _scripted(name: str, is_small: bool) -> Iterator[tuple[str, float]]:
    shapes = replace(MODELS[name], has_head=name == WITH_HEAD, says_one_word=True)
    with tempfile.TemporaryDirectory() as folder:
        write_file(path := Path(folder, "model.gguf"), shapes.shrunk() if is_small else shapes)
        model = load(path)[0]
    generate, count = cast(Generate, model.generate), FEW_TOKENS if is_small else NEW_TOKENS
    head, words = cast(Drafts, generate.drafts).helper, model.config.vocab_size
    call = partial(generate, **random_prompts(SHORT_PROMPT), max_new_tokens=count, eos_token_id=words, pad_token_id=0)

    def script(chance: float) -> torch.Tensor:
        size, rng = (1, SHORT_PROMPT + count + 8), torch.Generator().manual_seed(0)
        wrong = torch.randint(1, words, size, generator=rng)  # so that they take other experts
        return (wrong * (torch.rand(size, generator=rng) >= chance)).to("vk")

    def seconds(drafts: Drafts | None) -> float:
        generate.drafts = drafts
        if cast(torch.Tensor, call())[0, SHORT_PROMPT:].any():
            raise RuntimeError("the answer left the script")
        return median_seconds(call)

    plain = seconds(None)
    yield "generation", count / plain
    yield "waited_step_of_4", _waited_seconds(model, 4, count // 4) / _waited_seconds(model, 1, count // 4)
    yield "step_of_4", seconds(Scripted(None, AlwaysThree(is_timed=False), script=script(0))) / plain
    yield "never_accepted", plain / seconds(Scripted(head, script=script(0)))
    if head is not None:
        yield "often_accepted", plain / seconds(Scripted(head, script=script(ACCEPTED)))


def _page(name: str) -> Iterator[tuple[str, float]]:
    model, codec = load(name)
    tokenizer, message = tokenizer_in(codec), {"role": "user", "content": EDIT}
    text = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(cast(str, text), add_special_tokens=False, return_tensors="pt").to("vk")
    with mock.patch.object(ModelSteps, "keep", autospec=True, side_effect=ModelSteps.keep) as keep:
        generate = cast(Callable[..., torch.Tensor], model.generate)
        answer = generate(**inputs, max_new_tokens=len(tokenizer.encode(PAGE)), do_sample=False)
    answer = answer[0, inputs.input_ids.shape[1] :]
    print(ascii(tokenizer.decode(answer)), file=sys.stderr)  # the figure means little unless this is the page
    yield "tokens", len(answer)
    yield "steps_a_token", 1 - sum(each.args[1] - 1 for each in keep.call_args_list) / len(answer)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.drafts", description=__doc__)
    parser.add_argument("--only", choices=TARGETS, nargs="+", action="extend", metavar="ROW", help=", ".join(TARGETS))
    parser.add_argument("--small", action="store_true", help="tiny shapes for the scripted rows, for a CPU driver")
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="rewritten after each figure")
    options = parser.parse_args(argv)
    if options.out and not options.out.parent.is_dir():
        parser.error(f"--out: there is no folder {options.out.parent}")
    rows: list[dict[str, object]] = []
    for row in options.only or TARGETS:
        rows.append({"model": REAL_MODEL if row == "page" else row})
        for name, figure in _page(REAL_MODEL) if row == "page" else _scripted(row, options.small):
            rows[-1][name], line = rounded(figure), f"{row:<18}{name:<20}{rounded(figure):>8,g}"
            if target := TARGETS[row].get(name):
                is_met = figure <= target if name in UPPER_BOUNDS else figure >= target
                line += f"   target {target}: {'met' if is_met else 'MISSED'}"
            print(line, flush=True)
            if options.out:
                results = {"format_version": FORMAT_VERSION, "device": VK.get_device_name(), "rows": rows}
                options.out.write_text(json.dumps(results, indent=1) + "\n")
        gc.collect()
        VK.empty_cache()
    return 0


if __name__ == "__main__":
    sys.exit(main())
