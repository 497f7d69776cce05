"""The delta rule in chunks, on the matrix units: the three kernels of shaders/recurrent/chunks.glsl."""

from dataclasses import dataclass
from typing import NamedTuple

from vkgemm._core.caps import Caps
from vkgemm._plan.copy import deliver, packed_copy
from vkgemm._plan.paths import largest_matrix_shape, shape_constants
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, ceil_div
from vkgemm._plan.rates import rates_of, spill_slowdown
from vkgemm._plan.recurrent.sequences import Bounds, has_aligned_tokens, token_arguments, type_constants

BLOCK, LARGEST_KEY = 16, 128  # the shaders'
SPLITTING_LANES, SOLVING_SUBGROUPS, SUBGROUPS = 8, 4, 8
LONGEST_PART = 2048  # tokens of one round of the three kernels, which bounds the scratch
# These two are fitted to an H100.
SHARE_OF_MATRIX_RATE = 0.135
PREPARING_US = 6.0  # the least time of the first two kernels
# Intel's compiler finds so many values live in delta_chunks. It then comes after the scan, but can still be asked for.
REGISTERS, SPILLING = 254, 20


class Rule(NamedTuple):
    """A call's operands, with each token's values together and a contiguous y."""

    q: Operand
    k: Operand
    v: Operand
    g: Operand
    beta: Operand
    state: Operand
    y: Operand
    scale: float
    normalizes: bool


@dataclass(frozen=True)
class Chunks:
    """`columns` are those of the state in one workgroup."""

    tokens: int
    columns: int

    def count(self, batch: int, sequences: int, tokens: int) -> int:
        """The most that a part may have. Each sequence starts a new one."""
        return batch * ceil_div(tokens, self.tokens) if batch == sequences else tokens // self.tokens + sequences

    def estimate_us(self, caps: Caps, batch: int, sequences: int, tokens: int, heads: int, dk: int, dv: int) -> float:
        rates, groups, count = rates_of(caps), heads * dv // self.columns, self.count(batch, sequences, tokens)
        products = 3 * self.tokens * self.columns * (3 * dk + 2 * self.tokens)
        rounds = max(ceil_div(groups * count, rates.units), ceil_div(tokens, self.tokens))
        rounds += ceil_div(groups * sequences, rates.units)  # a workgroup starts and ends in about a chunk's time
        moved_bytes = 8 * heads * (2 * count * self.tokens * dk + sequences * dk * dv)
        in_turn_us = rounds * products / (SHARE_OF_MATRIX_RATE * rates.matrix_products)
        in_turn_us *= spill_slowdown(caps, REGISTERS, caps.subgroup_size, least=SPILLING)
        return LAUNCH_US + PREPARING_US + moved_bytes / rates.memory_bytes + in_turn_us


def chunks_rejection(caps: Caps, dk: int, dv: int) -> str | None:
    shape = largest_matrix_shape(caps, "F32")
    if not shape or shape._replace(sums="F16") not in caps.matrix_shapes or 8 * caps.subgroup_size < shape.m * shape.n:
        return "the device's matrices do not suit the chunks"
    if dk % BLOCK or dk > LARGEST_KEY or dv % (2 * shape.n):
        return (
            f"chunks need a dk that is a multiple of {BLOCK} up to {LARGEST_KEY}, and a dv that is one of {2 * shape.n}"
        )
    return None


def chunks_for(caps: Caps, dk: int) -> Chunks | None:
    """None if they do not fit the device."""
    shape = largest_matrix_shape(caps, "F32")
    assert shape
    chunks = Chunks(2 * shape.m, 2 * shape.n)
    shared_bytes = 4 * max(dk, chunks.tokens) * (chunks.columns + 8) + 8 * chunks.tokens * (chunks.columns + 4) + 64
    fits = shared_bytes <= caps.max_shared_memory and SUBGROUPS * caps.subgroup_size <= caps.max_threads
    return chunks if fits else None


def add_chunks(builder: Builder, chunks: Chunks, rule: Rule, bounds: Bounds) -> None:
    caps, (key_heads, dk), (heads, dv) = builder.caps, rule.q.layout.shape[2:], rule.v.layout.shape[2:]
    q, k, v = (each if has_aligned_tokens(each) else packed_copy(builder, each) for each in rule[:3])
    staged = builder.scratch(rule.y.layout.type, rule.y.layout.shape) if rule.y.layout.misalignment else None
    most = chunks.count(bounds.batch, bounds.sequences, min(bounds.tokens, LONGEST_PART))
    keys = builder.scratch("F16", (most, key_heads, 4 * chunks.tokens, dk))
    lengths = builder.scratch("F32", (most, key_heads, chunks.tokens, 2))
    solved = builder.scratch("F16", (most, heads, 4 * chunks.tokens, chunks.tokens))
    factors = builder.scratch("F32", (most, heads, 2 * chunks.tokens, 4))

    common = bounds.constants | shape_constants(caps, "F32") | {"KEY_HEADS": key_heads, "VALUE_HEADS": heads, "DK": dk}
    split = token_arguments({"q": q, "k": k}) | {"keys": keys.write(), "lengths": lengths.write(), "scale": rule.scale}
    solve = token_arguments({"g": rule.g, "beta": rule.beta}) | {"keys": keys.read(), "lengths": lengths.read()}
    solve |= {"solved": solved.write(), "factors": factors.write()}
    advance = token_arguments({"v": v}) | {"state": rule.state.write(), "y": (staged or rule.y).write()}
    advance |= {"keys": keys.read(), "solved": solved.read(), "factors": factors.read()}
    for part in bounds.parts(LONGEST_PART):
        sizes = bounds.batch, bounds.sequences, part["last"] - part["first"]
        count, where = chunks.count(*sizes), bounds.arguments | part
        estimate = chunks.estimate_us(caps, *sizes, heads, dk, dv)
        constants = common | type_constants(q=q, k=k) | {"NORMALIZES": rule.normalizes}
        threads = SPLITTING_LANES * chunks.tokens
        builder.dispatch("delta_split", threads, count * key_heads, constants, split | where, estimate / 5)
        constants, threads = common | type_constants(g=rule.g, beta=rule.beta), SOLVING_SUBGROUPS * caps.subgroup_size
        builder.dispatch("delta_solve", threads, count * heads, constants, solve | where, estimate / 5)
        constants, threads = common | type_constants(v=v, y=rule.y) | {"DV": dv}, SUBGROUPS * caps.subgroup_size
        constants["FETCHES_AHEAD"] = caps.vendor == "NVIDIA"  # on AMD's, the matrices would not fit the registers
        groups = bounds.sequences * heads * dv // chunks.columns
        builder.dispatch("delta_chunks", threads, groups, constants, advance | where, estimate * 3 / 5)
    deliver(builder, staged, rule.y)
