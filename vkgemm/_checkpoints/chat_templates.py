"""A GGUF file's chat templates, written so that they give the prompt that llama.cpp would."""

import re
from collections.abc import Mapping

_KEY = "tokenizer.chat_template"
_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def chat_templates(metadata: Mapping[str, object], bos: str | None) -> str | dict[str, str] | None:
    """One template, or several by name, as a tokenizer's `chat_template`. `bos` begins every prompt, if it is given."""
    found = {
        key.removeprefix(_KEY).removeprefix(".") or "default": value
        for key, value in metadata.items()
        if (key == _KEY or key.startswith(f"{_KEY}.")) and isinstance(value, str) and value
    }
    if found.get("default", "chatml") == "chatml" and "tool_use" in found:
        found["default"] = found["tool_use"]
    elif found.get("default") == "chatml":  # a name, where others have the template itself
        found["default"] = _CHATML
    if bos:
        found = {name: _beginning_with(bos, template) for name, template in found.items()}
    return found["default"] if list(found) == ["default"] else found or None


def _beginning_with(bos: str, template: str) -> str:
    """The template, made to write BOS where it does not.

    llama.cpp adds that token as it tokenizes. transformers adds none to a template's text.
    """
    if "bos_token" not in template and bos not in template:
        return "{{ bos_token }}{# the file asks for BOS #}\n" + template  # Jinja drops a newline after a comment
    # A template that marks the answers was written for transformers, and wrapping it would move the marks.
    if re.match(r"{{-?\s*bos_token\s*-?}}", template) or re.search(r"{%-?\s*generation\s*-?%}", template):
        return template
    return (
        "{% set whole_prompt %}\n" + template.removesuffix("\n") + "{%+ endset %}"
        "{% if not whole_prompt.startswith(bos_token) %}{{ bos_token }}{% endif %}{{ whole_prompt }}"
    )
