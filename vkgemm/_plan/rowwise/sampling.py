"""`sample` as dispatches."""

from typing import Any

from vkgemm._core.caps import Caps
from vkgemm._core.dtypes import SHADER_TYPES
from vkgemm._plan.checks import check_floats, check_integers, check_row_lengths, result_layout
from vkgemm._plan.copy import PIECE, aligned_rows, contiguous_as, deliver
from vkgemm._plan.layout import IMMEDIATE, Layout
from vkgemm._plan.loops import check_turns
from vkgemm._plan.plan import LAUNCH_US, Builder, Operand, Plan, Pointer, ceil_div, round_up
from vkgemm._plan.rates import rates_of

# The inputs after the logits and the history, in the order of their bits in each kernel.
DRAWING = {"temperature": "F32", "top_k": "I32", "top_p": "F32", "min_p": "F32", "seed": "I32", "step": "I32"}
PENALTIES = dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), "F32")
OPTIONS = DRAWING | PENALTIES
THREADS, CPU_THREADS = 1024, 64
MOST_PASSES = 9  # over a row
SEGMENT = 64  # logits, as in shaders/rowwise/sample.comp
TOP_THREADS, LEAST_TURNS_FOR_TOPS = 64, 4


def plan_sample(caps: Caps, logits: Layout, history: Layout | None, *others: Any) -> Plan:
    given, out = dict(zip(OPTIONS, others, strict=False)), others[len(OPTIONS)]
    _check(logits, history, given)
    (rows, words), builder = logits.shape, Builder("sample", caps, inputs=2 + len(OPTIONS))
    result = builder.output(result_layout("sample", (rows,), "I32", out))
    if not rows:
        return builder.plan
    most = min(THREADS, caps.max_threads, caps.max_shared_memory // 32)
    threads = CPU_THREADS if caps.kind == "cpu" else 1 << most.bit_length() - 1
    check_turns(builder, ceil_div(words, threads) * (MOST_PASSES + 1), f"a row of {words:,} logits")
    estimate = LAUNCH_US + MOST_PASSES * 4 * rows * words / rates_of(caps).memory_bytes

    def dispatch(
        module: str, source: Operand, names: dict[str, str], more: dict[str, Any], grid: tuple[int, int], **flags: int
    ) -> None:
        constants = {"TYPE": SHADER_TYPES[source.layout.type], "PER_ROW": 0, **flags}
        row_stride = source.layout.strides[0] if rows > 1 else 0
        arguments = more | {"logits": source.read(), "rows": rows, "words": words, "rowStride": row_stride}
        for bit, (name, type) in enumerate(names.items()):
            option, (first, _, rest) = Operand(2 + list(OPTIONS).index(name), given[name]), name.partition("_")
            is_per_row = option.layout != IMMEDIATE
            constants["PER_ROW"] |= is_per_row << bit
            pointer = contiguous_as(builder, option, type).read() if is_per_row else Pointer(option.slot)
            arguments[first + rest.title()] = pointer
        builder.dispatch(module, *grid, constants, arguments, estimate)

    source = aligned_rows(builder, Operand(0, logits))
    if history and history.size:
        check_turns(builder, ceil_div(history.shape[1] + 2 * words, threads), f"a history of {history.shape[1]:,}")
        lowered, seen = builder.scratch("F32", (rows, round_up(words, PIECE))), Operand(1, history)
        more = {"result": lowered.write(), "resultStride": lowered.layout.shape[1], "tokens": history.shape[1]}
        more["history"] = contiguous_as(builder, seen, "I32").read()
        dispatch("penalize", source, PENALTIES, more, (threads, rows))
        source = lowered
    staged = builder.scratch("I32", (rows,)) if others[len(OPTIONS) + 1] or not result.layout.is_contiguous else None
    tops = None
    if words > LEAST_TURNS_FOR_TOPS * PIECE * threads:
        tops = builder.scratch("I32", (rows, ceil_div(words, SEGMENT)))
        grid = TOP_THREADS, ceil_div(tops.layout.size, TOP_THREADS)
        dispatch("sample", source, DRAWING, {"result": 0, "tops": tops.write()}, grid, FINDS_TOPS=True)
    ends = {"result": (staged or result).write(), "tops": tops.read() if tops else 0}
    dispatch("sample", source, DRAWING, ends, (threads, rows), HAS_TOPS=bool(tops))
    deliver(builder, staged, result)
    return builder.plan


def _check(logits: Layout, history: Layout | None, given: dict[str, Layout]) -> None:
    check_floats("sample", logits=logits)
    if len(logits.shape) != 2 or not logits.shape[1]:
        raise ValueError(f"sample: logits must be [rows, words], with at least one word, not {logits.shape}")
    check_row_lengths("sample", logits._replace(type="F32"))
    rows = logits.shape[0]
    if history:
        check_integers("sample", history=history)
        if len(history.shape) != 2 or history.shape[0] != rows:
            raise ValueError(f"sample: history must be [{rows}, tokens], not {history.shape}")
    for name, layout in given.items():
        if layout != IMMEDIATE:
            (check_floats if OPTIONS[name] == "F32" else check_integers)("sample", **{name: layout})
            if layout.shape != (rows,):
                raise ValueError(f"sample: {name} must be a number, or one for each of {rows} rows, not {layout.shape}")
