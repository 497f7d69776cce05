"""A conversation's messages as a model's inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

from torch import Tensor
from transformers import BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

if TYPE_CHECKING:
    from PIL.Image import Image

Messages = list[dict[str, str]]


class PromptError(ValueError):
    """The conversation is as it was before the prompt."""


class Picture(NamedTuple):
    image: Image
    processor: ProcessorMixin


class Prompt(NamedTuple):
    ids: list[int]
    image_inputs: dict[str, object]  # what else the model needs, until its cache holds the image
    image_end: int  # the number of tokens up to the image's last

    def with_ids(self, ids: list[int]) -> Prompt:
        """Cut short, or continued with text. What is given for each token goes on as for the last one."""
        places = [min(place, len(self.ids) - 1) for place in range(len(ids))]
        inputs = {
            name: each[:, places] if isinstance(each, Tensor) and each.shape == (1, len(self.ids)) else each
            for name, each in self.image_inputs.items()
        }
        return Prompt(ids, inputs, self.image_end)


def text_prompt(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, opens_answer: bool, **variables: bool
) -> Prompt:
    if tokenizer.chat_template:
        render = cast(Callable[..., str], tokenizer.apply_chat_template)
        text = render(messages, add_generation_prompt=opens_answer, tokenize=False, **variables)
    else:
        text = "\n\n".join(message["content"] for message in messages)
    ids: list[int] = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template, verbose=False)
    if not ids:
        raise ValueError("the tokenizer makes no tokens of the prompt")
    return Prompt(ids, {}, 0)


def picture_prompt(picture: Picture, messages: Messages, opens_answer: bool, **variables: bool) -> Prompt:
    """The image opens the user's first message."""
    image, processor = picture
    if not processor.chat_template:
        raise ValueError("this model has no chat template, which would say where an image goes")
    if (mark := getattr(processor, "image_token", None)) and any(str(mark) in each["content"] for each in messages):
        raise PromptError(f"a message cannot hold {mark}, which stands for the image")
    parts: list[list[dict[str, object]]] = [[{"type": "text", "text": each["content"]}] for each in messages]
    parts[[each["role"] for each in messages].index("user")].insert(0, {"type": "image", "image": image})
    chat = [{**each, "content": content} for each, content in zip(messages, parts, strict=True)]
    encode = cast(Callable[..., BatchFeature], processor.apply_chat_template)
    inputs = dict(
        encode(
            chat, add_generation_prompt=opens_answer, tokenize=True, return_dict=True, return_tensors="pt", **variables
        )
    )
    ids: list[int] = inputs.pop("input_ids")[0].tolist()
    inputs.pop("attention_mask", None)
    marks = set(processor.image_token_ids) - {None}
    places = [place for place, each in enumerate(ids) if each in marks]
    if marks and not places:
        raise ValueError("this model's chat template leaves the image out")
    return Prompt(ids, inputs, places[-1] + 1 if places else len(ids))
