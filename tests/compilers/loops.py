"""Finds a kernel's main loop in AMD's or Intel's assembly, and counts its instructions by kind."""

import re
from collections import Counter
from typing import NamedTuple


class Syntax(NamedTuple):
    label: str
    jump: str  # that may go backwards
    kinds: dict  # an instruction is of the first kind whose pattern it matches
    multiply_add: str


SYNTAXES = {
    "radv": Syntax(
        r"(BB\d+):",
        r"s_c?branch\w* (BB\d+)",
        {
            "matrix": r"v_wmma",
            "vector": r"v_",
            "shared": r"ds_",
            "scratch": r"scratch_",
            "store": r"(global|flat|buffer)_store",
            "load": r"(global|flat|buffer)_load",
            "wait": r"s_(wait|delay|nop|clause)",
            "scalar": r"",
        },
        r"v_(dual_|pk_)?(fma|mac|mad_f|dot)",
    ),
    "anv": Syntax(
        r"(LABEL\d+):",
        r"while\(\d+\) +JIP: +(LABEL\d+)",
        {
            "matrix": r"dpas",
            "scratch": r"send.*(, ss \)|OWORD block (read|write), bti 253)",
            "shared": r"send.*(slm MsgDesc: \( (load|store|atomic)|Surface = 254)",
            "store": r"send.*MsgDesc: \(.*(store|write)",
            "load": r"send.*MsgDesc: \(.*(load|read)",
            "wait": r"sync|nop",
            "vector": r"",
        },
        r"mad|dp4a",
    ),
}


def main_loop(driver, assembly):
    """The instructions of the loop with the most multiply-adds of its own.

    If it loads nothing from memory, the main loop is the nearest one round it that does.
    """
    syntax = SYNTAXES[driver]
    instructions, loops = _parse(syntax, assembly)

    def own(loop):
        inner = [other for other in loops if other != loop and _holds(loop, other)]
        return [instructions[at] for at in loop if not any(at in other for other in inner)]

    def work(loop):
        return tuple(
            sum(bool(re.match(pattern, each)) for each in own(loop))
            for pattern in (syntax.kinds["matrix"], syntax.multiply_add, "")
        )

    heaviest = max(loops, key=work, default=range(0))
    around = [instructions[loop.start : loop.stop] for loop in sorted(loops, key=len) if _holds(loop, heaviest)]
    return next((each for each in around if count(driver, each)["load"]), instructions[heaviest.start : heaviest.stop])


def count(driver, instructions):
    kinds = SYNTAXES[driver].kinds.items()
    return Counter(next(kind for kind, pattern in kinds if re.match(pattern, each)) for each in instructions)


def _holds(outer, inner):
    return outer.start <= inner.start and inner.stop <= outer.stop


def _parse(syntax, assembly):
    instructions, labels, ends = [], {}, {}
    # Intel describes a message on a second line. A dual instruction of AMD's is one line, and counts as one.
    for line in re.sub(r"\n +(?=\w+ MsgDesc)", " ", assembly).splitlines():
        line = re.sub(r"^\([+-]f[^)]*\) *", "", line.strip())  # Intel's predicate
        if label := re.fullmatch(syntax.label, line):
            labels[label[1]] = len(instructions)
        elif line:
            instructions.append(line)
            if (jump := re.match(syntax.jump, line)) and jump[1] in labels:
                ends[labels[jump[1]]] = len(instructions)
    return instructions, [range(start, end) for start, end in ends.items()]
