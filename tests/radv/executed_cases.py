"""What the emulator runs: small conformance cases that reach every kernel, and each tiling on one small problem."""

import re
from functools import partial

import numpy as np

import vkgemm as vg
from vkgemm._conformance import Case, all_cases
from vkgemm._conformance.case import Route
from vkgemm._conformance.expect import F32, expect_close
from vkgemm._oracle import reference, tolerances
from vkgemm._plan.selection import restricted
from vkgemm._weights.samples import random_weights

# Of the cases' ids. The direct kernels get the most.
WANTED = (
    r"linear/(Q4_K|F16)/ragged/(coopmat|packed|plain)",
    r"linear/(Q4_K|F16)/one-row/(matvec|.*direct)",
    r"linear/(Q4_0|Q6_K|Q8_0|IQ4_NL|Q5_K|MXFP4|TQ1_0|Q1_0|Q2_0|INT4_G128|BF16)/ragged/.*direct",
    r"linear/(Q4_0|Q6_K|Q2_K|MXFP4|INT4_G128)/one-row/matvec",
    r"linear/Q4_K/.*/packed:matmul_bytes",
    r"linear/Q4_0/(k96|float16-sums)/.*direct",
    r"matmul/F16/batches-split/.*direct",
    r"matmul/(F16/halves-(a-b|a-b.T|a.T-b|split)|Q4_K/w|BF16/across)/.*strided|linear/F32/(ragged|x-nan-row)/.*split",
    r"moe_linear/Q4_0/(few|many)-weighted/(.*direct|packed)",
    r"scaled_mm/(E4M3/strips-by-blocks/.*direct|I8/exact(-m1)?/(coopmat|plain|matvec)|I8/exact-past-int32/auto)",
    r"scaled_mm/INT2_ROW/rows-by-rows/coopmat",
    r"attention/F16/ragged/(coopmat|plain)",
    r"attention/(Q8_0/ragged|F16/d40|F16/causal|F16/mask-causal|F16/lq1-split)/.*direct",
    r"attention/(F32/spread-100|F16/hidden-by-causal)/(coopmat|plain)|attention_backward/F16/hidden-by-causal/auto",
    r"attention/F16/ragged-packed-self/plain|attention_backward/B?F16/(d8-dv8|d16-dv128|mask-of-booleans)/auto",
    r"matmul/BF16/bfloats-(a-b.T|a.T-b)/.*bfloat|sample/F32/each-row-its-own/",
    r"(gated_delta_rule|causal_conv)/(F32/(ragged-with-margins|joined-128)|F16/plain)/",
    r"gated_delta_layer/F32/(token-128-by-128|token-with-bias|padded)/|gated_rms_norm/F16/ragged/",
    r"gated_delta_rule_backward/F32/plain/|moe_linear/Q4_K/transposed/(plain|.*strided)",
    r"attention_backward/F16/(d256-dv256|softcap-sinks-mask)/auto",
    r"selective_scan/F32/(ragged-with-margins|decays-each)/",
    r"merge_attention/F32/with-float16/",
    r"KVCache/(Q8_0/append|F32/append-rope-neox|F16/attend-step(-long)?)/",
    r"KVCache/F16/attend-(step-(norms|window-sinks|ring|mask|latent)|prompt-ring)/|attention/F16/latent-decoding/.*direct",
    r"PagedKVCache/F16/attend-step-(norms|window-sinks)/",
    r"moe_route/F32/(softmax|softmax-expert-scales|sigmoid-groups)/",
    r"rotate/F32/odd-pieces/|rms_norm/F32/residual/|sample/F32/best-of-a-long-row/",
    r"moe_linear/Q4_0/few-scores/(.*direct|matvec)|linear/BF16/w-(nan-row|outlier-meets-zeros)-m1/.*direct",
    r"moe_linear/Q4_0/few-gate-residual/.*direct",
    r"moe_linear/Q4_0/(few|many)-(norm-bias|gate-residual)/auto|linear/F32/router-norm/matvec",
    r"(rms_norm|swiglu|add|argmax|embedding|topk_softmax)/B?F16/ragged/",
    r"rope/F16/neox-ragged/|embedding/Q4_K/k768/|astype/F32/to-float16/|adamw_step/BF16/aligned-f32-grads/",
    r"astype/F32/turned-to-float16/|elementwise/(F32/(divide|gelu)|F16/exp|BF16/fused-gates|I64/multiply)/|index/F16/rows/",
    r"conv/(F16|BF16|F32)/3x3-first/(coopmat|packed|plain)|conv/F16/(3x3-last|depthwise-first)/auto",
    r"(max_pool/F16/3x3|resize/F16/doubled|group_norm/F16/silu)-first/|vecdot/F32/broadcast-rows/|copy/F16/turned-",
    r"(reduce|cumsum)/F32/sum-(rows|columns)/|(sort|softmax)/F32/\w+-rows/|layer_norm/F32/both-rows/|norm_backward/F32/\w+-rows/",
)


def conformance_cases(device):
    wanted = re.compile("|".join(WANTED))
    return [case for case in all_cases() if wanted.match(case.id) and not (case.large or case.route.obstacle(device))]


def tiling_cases(device):
    """Small problems get small tiles, so the tiles of large ones are forced on them."""
    rng, found = np.random.default_rng(0), []
    w = random_weights("Q4_K", (70, 256))
    for rows in (1, 40):
        x = rng.standard_normal((rows, 256), np.float32)
        large = (np.empty((1 if rows == 1 else 512, 4096), np.float32), random_weights("Q4_K", (4096, 4096)))
        found += _for_each_tiling(device, vg.linear, "Q4_K", large, (x, w), reference.linear(x, w), tolerances.PRODUCT)
    tall = rng.standard_normal((140, 256), np.float32)  # reaches the last rows of the tallest tiles
    answer, is_tall = reference.linear(tall, w), re.compile(r"tiling-128-.*direct").search
    cases = _for_each_tiling(device, vg.linear, "Q4_K", large, (tall, w), answer, tolerances.PRODUCT)
    found = [*(case for case in cases if is_tall(case.id)), *found]
    how = (large, (tall, w), answer, tolerances.RELAXED_SUMS)
    cases = _for_each_tiling(device, vg.linear, "Q4_K", *how, accumulate="int32")
    found += [case for case in cases if case.route.kernel == "matmul_bytes"]
    q, k, v = (random_weights("F16", (1, 1, rows, 128), seed, size=1) for seed, rows in enumerate((35, 70, 70)))
    q, answer = q.astype(np.float32), reference.attention(q, k, v)[0]
    for precision in ("float32", "float16"):  # on RDNA3, split queries of this size fit no direct tile
        found += _for_each_tiling(
            device, vg.attention, "F16", (q, k, v), (q, k, v), answer, tolerances.ATTENTION, qk_precision=precision
        )
    return list({case.id: case for case in reversed(found)}.values())


def _for_each_tiling(device, operation, format, large, operands, answer, tolerance, **options):
    def run(candidate, device):
        with restricted(candidate=candidate):
            result = operation(*(vg.asarray(each, device=device) for each in operands), **options)
        return expect_close(result.numpy(), answer, F32, tolerance)

    ranked = vg.explain(operation, *large, **options)._choice.ranked
    for candidate in {each.tiling: each._replace(splits=1) for each in ranked}.values():
        name = "tiling-" + "-".join(str(int(value)) for value in vars(candidate.tiling).values())
        yield Case(operation.__name__, format, name, partial(run, candidate), Route(candidate.path, candidate.kernel))
