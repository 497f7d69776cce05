"""The pipelines that the planner picks for a device, on the problems of language models."""

import dataclasses
from itertools import product

from tests.support import plans
from vkgemm._core import modules
from vkgemm._core.caps import configured
from vkgemm._plan.attention.problem import KV_TYPES
from vkgemm._plan.paths import (
    has_bfloat_matrices,
    largest_matrix_shape,
    path_rejection,
    path_reluctance,
    shape_constants,
)
from vkgemm._plan.plan import Dispatch
from vkgemm._plan.rates import has_few_registers
from vkgemm._plan.selection import restricted
from vkgemm._weights.formats import DENSE_FORMATS, TYPICAL_FORMATS

NEED_COOPMAT2 = ("_coopmat2", "_workgroup")
NEED_MATRICES = ("_coopmat", "_direct", "_strided", "_split", "_weighed", "_lanes", "scale_exponents", "ceiling_matrix")
NEED_MATRICES += ("attention_backward", "delta_solve", "delta_chunks")
NEED_FLOAT16 = ("narrow_rows", "_packed", "_bytes")
SPILL_ON_INTEL = ("attention_coopmat", "delta_split", "delta_solve", "delta_chunks")  # so they run only if forced
DENSE_SIZES = ((4096, 4096, 4096), (512, 768, 768), (16, 4096, 2048), (2048, 16, 4096))
PATCHES = {f"{type} patches": type for type in ("F16", "BF16", "F32")}
OWN_CODE = (
    "ranked",
    "weighed",
    "BF16 weights",
    "transposed experts",
    *PATCHES,
)  # variants that a tiling's first problem cannot stand for


def kernel_of(module):
    return module.partition(".")[0]


def runnable_kernels(caps):
    absent = NEED_COOPMAT2 + NEED_MATRICES * (not _takes_matrices(caps))
    absent += NEED_FLOAT16 * bool(path_rejection("packed", caps)) + ("_bytes",) * (not caps.fast_integer_dot)
    absent += ("_bfloat",) * (not (has_bfloat_matrices(caps) and _takes_matrices(caps)))
    absent += SPILL_ON_INTEL * has_few_registers(caps)
    return {kernel for kernel in map(kernel_of, modules.manifest()) if not kernel.endswith(absent)}


def _takes_matrices(caps):
    return not (path_rejection("coopmat", caps) or path_reluctance("coopmat", caps))


def configurations(caps, every_format):
    """Dispatches by name. Each kernel and each chosen tiling comes once, and with `every_format` once for a format."""
    found = {dispatch.module: dispatch for dispatch in _ceilings(caps)}
    for variant, plan in _plans(caps, every_format):
        chosen = plan._choice and plan._choice.candidate
        for dispatch in plans.dispatches(plan):
            name = (
                dispatch.module if every_format or kernel_of(dispatch.module) == "chain" else kernel_of(dispatch.module)
            )
            if dispatch.module.startswith("attention_backward"):
                name += f" {variant} {dispatch.constants['RESULT'].name}"
            elif variant in PATCHES and dispatch.module.startswith("matmul"):  # one plan may have several products
                name += f" {[dispatch.constants[each] for each in ('TILE_M', 'TILE_N')]} {dispatch.threads} {variant}"
            elif chosen and chosen.kernel == kernel_of(dispatch.module):
                name += f" {tuple(vars(chosen.tiling).values())}" + f" {variant}" * (
                    every_format or variant in OWN_CODE
                )
            elif kernel_of(dispatch.module) == "group_norm":
                name += " scales" * ("SCALES" in dispatch.constants)
            elif dispatch.module.endswith((".products", ".patches")):
                name = dispatch.module
            elif dispatch.module in (
                "attention_step",
                "delta_step",
                "delta_backward",
                "selective_scan",
                "slide",
                "unpool",
                "resize",
            ) or (every_format and dispatch.module == "kv_append"):
                name += f" {variant}"
            found.setdefault(name, dispatch)
    return found


def _plans(caps, every_format):
    """The first problem to choose a tiling stands for it, so those that take the most registers come first."""
    formats = (*TYPICAL_FORMATS, *DENSE_FORMATS) if every_format else ("Q6_K", "F32")
    for format in formats:
        for m in (1, 4, 32, 512):
            yield format, plans.linear(caps, format, m, 4096, 4096, "F16" if format == "F32" else "F32", "epilogue")
        yield format, plans.linear(caps, format, 4096, 14336, 4096, extra="epilogue")
        for accumulate in ("float16", "int32"):
            yield format, plans.linear(caps, format, 512, 4096, 4096, accumulate=accumulate)
        yield from ((format, plan) for plan in plans.weight_passes(caps, format, 4096, 4096))
    for m, (n, k) in product((1, 2, 8, 128, 4096), ((1000, 4096), (14336, 4096), (4096, 14336))):
        yield "Q4_K", plans.linear(caps, "Q4_K", m, n, k, extra="norm")
    yield from (("Q6_K", plans.linear(caps, "Q6_K", m, 1024, 14336 // m, extra="gate")) for m in (1, 4))
    yield from ((f"router {m}", plans.linear(caps, "F32", m, 128, 2048, extra="norm")) for m in (1, 2, 4))
    for tokens in (1, 512):
        yield "experts", plans.moe_linear(caps, "Q4_K", tokens, 128, 8, 768, 2048)
        yield "across", plans.matmul(caps, "Q4_K", 1, tokens, 4096, 4096, across=True)
    yield from zip(("ranked", "weighed"), plans.token_experts(caps, "Q4_K", 256, 8, 2048, 768), strict=True)
    yield from (("BF16 weights", plans.linear(caps, "BF16", m, 4096, 4096)) for m in (16, 512))
    for format, (m, n, k), is_across in product(("F16", "F32"), DENSE_SIZES, (False, True)):
        yield f"{format} {is_across}", plans.dense_matmul(caps, format, 1, m, n, k, is_across, is_across)
    if _takes_matrices(caps):
        yield "F32", plans.linear(caps, "F32", 512, 4096, 4096, path="coopmat")
    if has_bfloat_matrices(caps) and _takes_matrices(caps):
        with restricted(kernel="matmul_bfloat"):
            found = [plans.dense_matmul(caps, "BF16", 1, *sizes, True, True) for sizes in DENSE_SIZES]
        yield from (("BF16", plan) for plan in found)
    for type, d in product(("F16", "BF16")[: 1 + has_bfloat_matrices(caps)] * _takes_matrices(caps), (64, 128)):
        yield f"{type} d={d}", plans.attention_backward(caps, type, 2048, d)
    for d in (64, 128, 256) * _takes_matrices(caps):
        yield f"every option d={d}", plans.attention_backward(caps, "F16", 2048, d, every_option=True)
    for tokens in (512, 2048):
        yield "transposed experts", plans.transposed_experts(caps, "Q4_K", tokens, 32, 4, 2048, 768)
    yield from ((f"scan {place}", plan) for place, plan in enumerate(plans.delta_backward(caps, 512, 128)))
    for d in (64, 128) * _takes_matrices(caps):
        yield from (
            (f"dropout {place} d={d}", plan) for place, plan in enumerate(plans.attention_with_dropout(caps, 512, d))
        )
    for d in (512, 256, 128):
        yield from ((f"d={d}", plan) for plan in plans.steps(caps, 1, 8, 2, 256, d))
    for d, batch in product((256, 128), (1, 64)):
        yield from ((f"d={d} pages b={batch}", plan) for plan in plans.steps(caps, batch, 4, 4, 256, d, page=64))
    yield from (("4 tokens", plan) for plan in plans.steps(caps, 1, 8, 2, 64, 128, tokens=4))
    for format, blocked, m in product(("INT2_ROW", "I8", "E4M3"), (True, False), (1, 32, 512)):
        yield format + " in blocks" * blocked, plans.scaled_mm(caps, format, m, 4096, 4096, blocked)
    if caps.lane_orders:  # what takes over if the probe finds no order
        unprobed = dataclasses.replace(caps, lane_orders=None)
        yield from (("Q6_K", plans.linear(unprobed, "Q6_K", m, 4096, 4096)) for m in (32, 512))
        yield from (("F16 d=128", plans.attention(unprobed, "F16", queries, 8192, 128)) for queries in (1, 2048))
    if not path_rejection("packed", caps):
        for accumulate in ("float32", "int32"):
            yield "Q6_K", plans.linear(caps, "Q6_K", 512, 4096, 4096, accumulate=accumulate, path="packed")
    yield "Q6_K", plans.linear(caps, "Q6_K", 512, 4096, 4096, path="plain")
    yield "I8", plans.scaled_mm(caps, "I8", 1, 64, 1 << 17)
    yield "I8", plans.scaled_mm(configured(caps, ["coopmat"], None, None), "I8", 512, 4096, 4096)
    for format in KV_TYPES if every_format else ("F32", "F16", "Q8_0"):
        for (d, dv), queries in product(((256, 256), (128, 128), (576, 512)), (1, 2048)):
            plan = plans.attention(caps, format, queries, 8192, d, dv, q_type="F32", every_option=True)
            yield f"{format} d={d}", plan
        for queries in (1, 512):
            yield f"{format} paged", plans.paged_attention(caps, format, 8, queries, 8192, 128, is_ragged=True)
        yield format, plans.append(caps, format, 1, 8, 512, 128, "neox")
    for queries in (1, 512):
        yield "latent", plans.latent_attention(caps, queries, 8192)
        yield "F16 d=512", plans.attention(caps, "F16", queries, 8192, 512, heads=16, kv_heads=2)
    for d, type in ((128, "F32"), (256, "BF16")):
        found = list(plans.recurrent_layer(caps, 4, 512, d, type, is_ragged=True, path="plain"))
        found += [plans.whole_delta_layer(caps, tokens, d, type) for tokens in (1, 512)]
        yield from ((f"{type} d={d}", plan) for plan in (*found, plans.selective_scan(caps, 512, 64, d, type)))
    if _takes_matrices(caps) and caps.vendor == "AMD":  # RDNA3 takes the chunks only when asked
        yield from (("", plan) for plan in plans.recurrent_layer(caps, 1, 512, 128, path="coopmat"))
    yield "decays each", plans.selective_scan(caps, 512, 1, 16)
    for (variant, type), sizes in product(
        PATCHES.items(), ((1, 96, 48, 3, 3), (2, 320, 128), (2, 1280, 16), (64, 64, 56))
    ):
        yield from ((variant, plan) for plan in plans.conv(caps, type, *sizes))
    yield from ((str(place), plan) for place, plan in enumerate(plans.image_operations(caps, 256)))
    yield from (("", plan) for plan in plans.small_operations(caps, 512, 1024))
    yield from (("", plan) for plan in plans.general_operations(caps, 512, 1024))


def _ceilings(caps):
    """The kernels that measure a device, and the one that looks at its lanes."""
    kernels = {"ceiling_read": {}, "ceiling_float": {}}
    if not path_rejection("coopmat", caps):
        kernels["ceiling_matrix"] = shape_constants(caps, "F32")
        kernels["find_lanes"] = dict(zip("MNK", largest_matrix_shape(caps, "F32"), strict=False))
    return [
        Dispatch(module, caps.subgroup_size if module == "find_lanes" else 128, (1, 1, 1), constants, {}, 0)
        for module, constants in kernels.items()
    ]
