"""The README and the manual, by their paths, and the parts of a page."""

import re
import textwrap

from tests.support.paths import ROOT

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in (*sorted(ROOT.glob("*.md")), ROOT / "bench/README.md", *sorted(ROOT.glob("docs/*.md")))
}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the model that the examples name
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.M | re.S)


def blocks(page, language):
    return [textwrap.dedent(body) for _, kind, body in FENCE.findall(PAGES[page]) if kind == language]


def prose(page):
    return FENCE.sub("", PAGES[page])


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))
