"""How far two sequences of tokens or characters agree."""

import operator
from collections.abc import Iterable
from itertools import takewhile


def common_length(one: Iterable[int | str], other: Iterable[int | str]) -> int:
    return len(list(takewhile(bool, map(operator.eq, one, other))))
