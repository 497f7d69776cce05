"""What passes to and from the engine, which may be in another process."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Finish = Literal["stop", "length", "error"]


class Request(NamedTuple):
    """One answer. Whoever makes it has checked it."""

    id: str
    tokens: list[int]
    max_tokens: int
    ends: frozenset[int]
    options: Mapping[str, float]  # a seed, and any of `sampling.NEUTRAL`
    bias: Mapping[int, float] = {}
    grammar: str | None = None  # in llguidance's form
    logprobs: int | None = None  # how many of the likeliest tokens to report, beside the drawn one
    turn_end: int | None = None  # the tokens that the conversation's next prompt will start with
    image_inputs: Mapping[str, object] = {}
    model: int = 0  # among the engine's. All but the first have an adapter


class Cancel(NamedTuple):
    id: str


class Output(NamedTuple):
    id: str
    token: int | None
    finish: Finish | None = None
    cached: int = 0  # tokens of the prompt that were not computed again
    logprobs: list[tuple[int, float]] | None = None  # the drawn token's, and then those of the likeliest
    error: str = ""


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_tokens: int = 0  # of the cache
    cache_tokens: int = 0
    warm_ups: int = 0


class Report(NamedTuple):
    """Of one step."""

    outputs: list[Output]
    load: Load


class Sizes(NamedTuple):
    """None leaves a size to the engine."""

    page_size: int = 64
    pages: int | None = None
    step_tokens: int | None = None
    requests: int | None = None  # in one step
    longest: int | None = None  # of a prompt with its answer
    share_of_memory: float | None = None
    shares_prefixes: bool = True
