"""The pass that scales rows into float16's range (shaders/matmul/narrow_rows.comp)."""

from enum import IntEnum
from typing import NamedTuple

from vkgemm._core.dtypes import ITEM_SIZES, SHADER_TYPES
from vkgemm._plan.atom import Interleaving
from vkgemm._plan.loops import check_turns
from vkgemm._plan.matmul.problem import SCALE_BLOCK
from vkgemm._plan.matmul.routing import Routing
from vkgemm._plan.matmul.rows import Rows
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Pointer, ceil_div, next_power_of_two, round_up
from vkgemm._plan.rates import rates_of

MOST_HELD = 4  # pieces of x in an invocation's registers
MOST_HELD_OPERANDS = 2048  # a prologue's pieces in a workgroup's
LARGEST_POWERS = {"E4M3": 8, "E5M2": 15}


class Order(IntEnum):
    NOWHERE = 0
    ROW_MAJOR = 1
    LANES_OF_1 = 2  # each lane of the direct kernel takes so many neighbouring pieces
    LANES_OF_2 = 3
    LANES_OF_4 = 4


class Narrowed(NamedTuple):
    """How a kernel wants x."""

    order: Order
    interleaving: Interleaving | None = None  # for the orders of lanes

    @property
    def row_multiple(self) -> int:
        """Where a batch, or an expert's rows, may start."""
        return self.interleaving.rows if self.interleaving else 1

    def constants(self) -> dict[str, int]:
        names = ("INTERLEAVED", "ROW_TABLE", "K_TABLE", "KEEPS_PIECES")
        return {"ORDER": self.order, **dict(zip(names, self.interleaving or (), strict=False))}


def narrow(builder: Builder, x: Rows, form: Narrowed, padded_k: int, tile_m: int, suffix: str) -> tuple[Rows, Operand]:
    """x in float16, and its exponents. Kernels read whole tiles, so there is room for them after the last row."""
    batch_rows = round_up(x.height, form.row_multiple)
    total = (x.batches - 1) * batch_rows + round_up(x.height, tile_m)
    narrowed, exponents = _scratch(builder, total, padded_k)
    result = Rows(narrowed, x.height, x.k, padded_k, x.batches, batch_rows if x.batches > 1 else 0, x.scales)
    _dispatch(builder, x, result, exponents, form, suffix)
    return result, exponents


def narrow_sorted(
    builder: Builder, x: Rows, routing: Routing, form: Narrowed, padded_k: int, tile_m: int, suffix: str
) -> tuple[Rows, Operand]:
    """As `narrow`, with a copy of its row for each (token, expert) pair, in the pair's sorted place."""
    assert routing.pair_of_row is not None
    total = round_up(routing.pair_of_row.layout.size, form.row_multiple) + tile_m
    narrowed, exponents = _scratch(builder, total, padded_k)
    result = Rows(narrowed, total, x.k, padded_k)
    pairs = x._replace(batches=routing.pairs // routing.pairs_per_row, height=routing.pairs_per_row)
    _dispatch(builder, pairs, result, exponents, form, suffix, routing.row_of_pair)
    return result, exponents


def narrow_weighed(
    builder: Builder, x: Rows, w: Rows, w_exponents: Pointer, padded_k: int, routing: Routing
) -> tuple[Rows, Operand]:
    """As `narrow` or `narrow_sorted`, for weights that are stored across k (shaders/matmul/narrow_weighed.comp)."""
    caps, rows, places = builder.caps, routing.pairs or x.height, routing.row_of_pair
    narrowed, shifts = builder.scratch("F16", (rows, padded_k)), builder.scratch("I32", (rows,))
    threads = 64 if caps.kind == "cpu" else min(256, caps.max_threads)
    check_turns(builder, 2 * x.k // (8 * threads), f"k = {x.k:,}")
    arguments = {
        "x": x.operand.read(),
        "wExponents": w_exponents,
        "narrowed": narrowed.write(),
        "shifts": shifts.write(),
        "ids": routing.ids.read() if routing.ids else 0,
        "rowOfPair": places.read() if places else 0,
    }
    sizes = {
        "rows": rows,
        "k": x.k,
        "paddedK": padded_k,
        "xStride": x.stride * x.batch_rows if places else x.stride,
        "wFirstRow": w.operand.layout.first_row,
        "experts": w.batches,
        "expertRows": w.batch_rows,
        "pairsPerRow": routing.pairs_per_row,
    }
    estimate = LAUNCH_US + 8 * rows * x.k / rates_of(caps).memory_bytes
    constants = {"X_TYPE": SHADER_TYPES[x.type], "SORTED": bool(places)}
    builder.dispatch("narrow_weighed", threads, rows, constants, arguments | sizes, estimate)
    return Rows(narrowed, rows, x.k, padded_k), shifts


def find_exponents(builder: Builder, w: Rows, marks_nan: bool = False) -> Operand:
    """The exponents of dense weights, numbered as their rows are."""
    exponents = builder.scratch("U8", ((w.batches - 1) * w.batch_rows + w.height,))
    _dispatch(builder, w, w._replace(operand=exponents), exponents, Narrowed(Order.NOWHERE), "", marks_nan=marks_nan)
    return exponents


def find_scale_exponents(builder: Builder, w: Rows) -> Operand:
    """The exponents of float8 weights with block scales."""
    assert w.scales
    exponents = builder.scratch("U8", (w.height,))
    arguments = {
        "scales": w.scales.operand.read(),
        "exponents": exponents.write(),
        "rows": w.height,
        "k": w.k,
        "typePower": LARGEST_POWERS[w.type],
    }
    check_turns(builder, w.k // SCALE_BLOCK, f"k = {w.k:,}")
    builder.dispatch("scale_exponents", 64, ceil_div(w.height, 64), {"W_SCALING": w.scales.scaling}, arguments)
    return exponents


def _scratch(builder: Builder, rows: int, padded_k: int) -> tuple[Operand, Operand]:
    """The rows and their exponents share one buffer, which makes an eager call cheaper."""
    both = builder.scratch("F16", (rows + ceil_div(rows, 2 * padded_k), padded_k))
    return both, both.indexed(slice(rows, None))


def _dispatch(
    builder: Builder,
    source: Rows,
    target: Rows,
    exponents: Operand,
    form: Narrowed,
    suffix: str,
    places: Operand | None = None,
    marks_nan: bool = False,
) -> None:
    caps, rates, rows = builder.caps, rates_of(builder.caps), source.batches * source.height
    # A few rows are a matter of latency, much of it in fetching the code. So they get many threads and no spare code.
    is_few = rows <= rates.units * (4 if places else 1) and not builder.for_any_size
    pieces = ceil_div(max(source.k, target.stride), 8)
    most = 64 if caps.kind == "cpu" else min(caps.max_threads, 1 << 10)
    if source.prologue and not (is_few and pieces <= MOST_HELD_OPERANDS):
        most = min(most, MOST_HELD_OPERANDS // MOST_HELD)
    wanted = next_power_of_two(ceil_div(source.k, 8 if is_few else 8 * MOST_HELD))
    row_threads = min(max(wanted, caps.subgroup_size, 64), most)
    threads = min(max(row_threads, 128), most)
    held = min(ceil_div(pieces, row_threads), MOST_HELD) if is_few else MOST_HELD
    check_turns(builder, (2 + bool(source.prologue)) * source.k // (8 * row_threads), f"k = {source.k:,}")
    constants = {
        "X_TYPE": SHADER_TYPES[source.type],
        **form.constants(),
        "MARKS_NAN": marks_nan,
        "SORTED": places is not None,
        "X_SCALING": source.scales.scaling if source.scales else 0,
        "PEAK_ROWS": threads // row_threads,
        "HELD": held,
        "HOLDS_ALL": is_few and held * row_threads >= pieces,
        **(source.prologue.constants() if source.prologue else {}),
    }
    arguments = {
        "x": source.operand.read(),
        "narrowed": target.operand.write(),
        "exponents": exponents.write(),
        "rowOfPair": places.read() if places else 0,
        "scales": source.scales.operand.read() if source.scales else 0,
        "prologue": source.prologue.extra.read() if source.prologue else 0,
        "rows": rows,
        "k": source.k,
        "paddedK": target.stride,
        "xStride": source.stride,
        "batchRows": source.height,
        "xBatchRows": source.batch_rows,
        "narrowedBatchRows": target.batch_rows,
    }
    estimate = LAUNCH_US + rows * source.k * (ITEM_SIZES[source.type] + 2) / rates.memory_bytes
    groups = ceil_div(rows, threads // row_threads)
    builder.dispatch("narrow_rows" + suffix, threads, groups, constants, arguments, estimate)
