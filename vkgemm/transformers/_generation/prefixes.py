"""How far two sequences of tokens agree."""

import operator
from collections.abc import Iterable
from itertools import takewhile


def common_length(one: Iterable[int], other: Iterable[int]) -> int:
    return len(list(takewhile(bool, map(operator.eq, one, other))))
