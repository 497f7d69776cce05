"""The cost models' factors, which bench/fit_cost_model.py fits to an H100 and writes to factors.json."""

import json
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

Factors = Mapping[str, float]
SHARED = "shared"  # the row of the factors that describe the device rather than a kernel


@cache
def stored_factors() -> dict[str, dict[str, Factors]]:
    """By family, and then by row."""
    return dict(json.loads(files("vkgemm").joinpath("_plan").joinpath("factors.json").read_bytes()))


@cache
def factors_for(family: str, row: str) -> Factors:
    rows = stored_factors()[family]
    return {**rows[SHARED], **rows[row]}
