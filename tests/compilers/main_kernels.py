"""The rows of scripts/loops for one GPU: the kernels that a model spends its time in."""

from tests.compilers import loops
from tests.compilers.compiler import lane_values
from tests.compilers.configurations import kernel_of
from tests.support import plans
from vkgemm._plan.matmul.cost import tile_bytes
from vkgemm._plan.matmul.problem import Problem
from vkgemm._plan.paths import byte_products_obstacle

N, K = 4096, 14336
ONE_ROW_FORMATS = ("Q4_K", "Q6_K", "Q2_K", "IQ3_XXS", "IQ2_XXS", "IQ1_S")


def rows(compiler):
    caps = compiler.caps
    products = [(format, 1, "float32") for format in ONE_ROW_FORMATS] + [("Q4_K", 512, "float32")]
    for format, m, accumulate in products + [("Q4_K", 512, "int32")] * (not byte_products_obstacle(caps)):
        plan, problem = plans.linear(caps, format, m, N, K, accumulate=accumulate), Problem(m, N, K, "F32", format)
        candidate = plan._choice.candidate
        tiling = candidate.tiling
        turn = tiling.tile_m * tiling.tile_n * tiling.work(problem, caps).round_length / tiling.threads(caps)
        yield {
            "work": f"{format}, m = {m}" + ", int8" * (accumulate == "int32"),
            **_figures(compiler, plan, turn),
            "cache_gb": round(
                candidate.groups(problem) * candidate.split_length(problem) * tile_bytes(problem, tiling) / 1e9, 3
            ),
        }
    plan = plans.attention(caps, "F16", 4096, 4096, 128)
    yield {"work": "attention 4096 x 4096", **_figures(compiler, plan, None)}


def _figures(compiler, plan, multiply_adds):
    """`multiply_adds` are those of one invocation in a turn of the loop, which the assembly does not tell."""
    candidate, driver = plan._choice.candidate, compiler.family.driver
    (dispatch,) = (each for each in plan._dispatches if kernel_of(each.module) == candidate.kernel)
    statistics, assembly, *_ = compiler.compile(dispatch, with_assembly=True)
    counts = loops.count(driver, loops.main_loop(driver, assembly))
    unit = "matrix" if counts["matrix"] else "multiply-add" if multiply_adds else "turn"
    units = counts["matrix"] or multiply_adds or 1
    sizes = ",".join(str(int(each)) for each in vars(candidate.tiling).values())
    figures = {"kernel": f"{candidate.kernel} {sizes}", "for each": unit}
    figures |= {kind: round(counts[kind] / units, 3) for kind in ("vector", "shared", "scratch")}
    if driver == "anv":  # where the occupancy does not depend on the registers
        return figures | {"registers": lane_values(statistics)}
    return figures | {"registers": statistics["VGPRs"], "waves": statistics["Subgroups per SIMD"]}
