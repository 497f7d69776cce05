"""On every recorded device, each valid problem gets a plan that fits. The limits are checked on the SPIR-V itself."""

import dataclasses
import math
from itertools import product
from random import Random

import numpy as np
import pytest

import vkgemm as vg
from tests.support import plans
from tests.support.records import RECORDS
from tests.support.specialized import Specialized
from vkgemm._core.caps import FEATURES, configured
from vkgemm._oracle import reference
from vkgemm._plan.attention.problem import KV_TYPES, Problem, terms_for
from vkgemm._plan.attention.tiling import SMALL_SHARED_BYTES
from vkgemm._plan.matmul.problem import Problem as Product
from vkgemm._plan.paths import path_rejection, path_reluctance
from vkgemm._plan.selection import restricted
from vkgemm._weights.formats import DENSE_FORMATS, FORMATS
from vkgemm._weights.samples import random_weights

# What Vulkan guarantees, and no more.
THE_LEAST = dataclasses.replace(
    RECORDS["moltenvk-m1"], subgroup_ops=False, float16=False, max_shared_memory=16384, max_invocations=128
)
DEVICES = RECORDS | {"the least": THE_LEAST}
on_each_device = pytest.mark.parametrize("record", DEVICES.values(), ids=DEVICES)
PROBLEMS = 10  # of each operation, on each device
WEIGHT_FORMATS = (*FORMATS, *DENSE_FORMATS * 4)


def draws(record, *largest):
    """Seeded: a generator, the record as `Device` might narrow it, and sizes spread over every order of magnitude."""
    random = Random(f"{record.name} {record.driver_id} {largest}")
    for _ in range(PROBLEMS):
        disable = random.choice([()] * 8 + [(feature,) for feature in FEATURES])
        caps = configured(record, disable, random.choice([None, *record.subgroup_sizes]), None)
        yield (
            random,
            caps,
            *(round(most ** random.triangular(0, 1, 1)) if random.random() < 0.9 else 1 for most in largest),
        )


def stored_length(format, size):
    multiple = FORMATS[format].k_multiple if format in FORMATS else 1
    return math.ceil(size / multiple) * multiple


def is_advertised(matrices, caps, threads):
    def allows(shape, matrix):
        wanted = ((shape.m, shape.k), (shape.k, shape.n), (shape.m, shape.n))[matrix.use]
        if matrix.type != (shape.sums if matrix.use == 2 else shape.operands):
            return False
        if not matrix.of_workgroup:
            return not shape.invocations and (matrix.rows, matrix.columns) == wanted
        is_granular = matrix.rows % wanted[0] == matrix.columns % wanted[1] == 0
        return shape.invocations == threads and is_granular and max(matrix[2:4]) <= caps.coopmat2_max_dimension

    shapes = caps.matrix_shapes + caps.workgroup_shapes
    return all(any(allows(shape, matrix) for shape in shapes) for matrix in matrices)


def shared_bytes(dispatch, caps):
    return Specialized(dispatch).shared_bytes() + caps.coopmat2_reserved_shared_memory * ("coopmat2" in dispatch.module)


def check_fits(plan, caps):
    assert plan._dispatches
    for dispatch in plans.dispatches(plan):
        module = Specialized(dispatch)
        assert dispatch.threads <= caps.max_invocations
        if caps.subgroup_sizes:
            assert math.ceil(dispatch.threads / caps.subgroup_size) <= caps.max_workgroup_subgroups
        if "subgroup_ops" in module.features or module.matrices():
            assert dispatch.threads % caps.subgroup_size == 0
        assert 1 <= min(dispatch.grid) <= max(dispatch.grid) <= caps.max_workgroup_count
        assert shared_bytes(dispatch, caps) <= caps.max_shared_memory, dispatch
        assert all(getattr(caps, feature) for feature in module.features), dispatch.module
        assert is_advertised(module.matrices(), caps, dispatch.threads), dispatch
        if module.matrices():  # VUID 08986: a format's table, of any length, lies before these arrays
            assert not any(start % 16 for start in module.matrix_array_starts()), dispatch
        assert not (module.matrices() and "coopmat" in caps.disabled)
        assert not ("coopmat2" in dispatch.module and "coopmat2" in caps.disabled)


def main_dispatch(plan):
    first_passes = (each for each in plan._dispatches if not each.constants.get("IS_SECOND_PASS"))
    (found,) = [each for each in first_passes if each.module.split(".")[0] == plan._choice.candidate.kernel]
    return found


def check_product(plan, caps, rows, n, k):
    """`rows` has the height of each matrix that takes tiles of its own."""
    check_fits(plan, caps)
    tiling, kernel = plan._choice.candidate.tiling, main_dispatch(plan)
    tiles = sum(math.ceil(height / tiling.tile_m) for height in rows) * math.ceil(n / tiling.tile_n)
    assert math.prod(kernel.grid) >= tiles * math.ceil(k / kernel.arguments["splitLength"])


def check_attention(plan, caps, kv_heads, rows, dv):
    check_fits(plan, caps)
    tiling, kernel = plan._choice.candidate.tiling, main_dispatch(plan)
    tiles = kv_heads * math.ceil(rows / tiling.tile_rows) * math.ceil(dv / kernel.constants["V_PART"])
    assert math.prod(kernel.grid) >= tiles * kernel.table["splits"]


def invocations(dispatch):
    return math.prod(dispatch.grid) * dispatch.threads


@on_each_device
def test_linear(record):
    for random, caps, m, n, k in draws(record, 5000, 200_000, 30_000):
        format, *options = map(random.choice, (WEIGHT_FORMATS, DENSE_FORMATS, plans.EXTRAS, ("float32", "float16")))
        k = stored_length(format, k)
        check_product(plans.linear(caps, format, m, n, k, *options), caps, [m], n, k)


@on_each_device
def test_matmul(record):
    for random, caps, batches, m, n, k in draws(record, 64, 2000, 8000, 8000):
        format, across = random.choice(WEIGHT_FORMATS), random.random() < 0.3
        n, k = (stored_length(format, n), k) if across else (n, stored_length(format, k))
        check_product(plans.matmul(caps, format, batches, m, n, k, across), caps, [m] * batches, n, k)


@on_each_device
def test_dense_products_in_any_order(record):
    for random, caps, batches, m, n, k in draws(record, 64, 4000, 4000, 8000):
        orders = (random.random() < 0.5 for _ in range(2))
        plan = plans.dense_matmul(caps, random.choice(DENSE_FORMATS), batches, m, n, k, *orders)
        check_product(plan, caps, [m] * batches, n, k)


@on_each_device
def test_a_decoding_step(record):
    for _, caps, batch, kv_heads, group, capacity, eights in draws(record, 8, 8, 8, 20_000, 32):
        for plan in plans.steps(caps, batch, kv_heads, group, capacity, 8 * eights):
            check_fits(plan, caps)


@on_each_device
def test_moe_linear(record):
    for random, caps, tokens, experts, top, n, k in draws(record, 5000, 3000, 8, 4000, 4000):
        format, pairs = random.choice(WEIGHT_FORMATS), tokens * top
        k = stored_length(format, k)
        plan = plans.moe_linear(caps, format, tokens, experts, top, n, k, weighted=random.random() < 0.5)
        used = min(experts, pairs)  # the most tiles are needed when all experts but one have a single row
        check_product(plan, caps, [1] * (used - 1) + [pairs - used + 1], n, k)


@on_each_device
def test_scaled_mm(record):
    for random, caps, m, n, k in draws(record, 5000, 20_000, 200_000):
        format = random.choice(["E4M3", "E5M2", "I8", "INT2_ROW"])
        k = stored_length(format, k)
        check_product(plans.scaled_mm(caps, format, m, n, k, blocked=random.random() < 0.5), caps, [m], n, k)


@on_each_device
def test_attention(record):
    for random, caps, queries, keys, d, dv, group in draws(record, 5000, 200_000, 1024, 1024, 8):
        format, q_type, every_option = map(random.choice, (list(KV_TYPES), DENSE_FORMATS, (False, True)))
        d, dv = stored_length(format, d), stored_length(format, dv)
        plan = plans.attention(caps, format, queries, keys, d, dv, 2 * group, 2, q_type, every_option)
        check_attention(plan, caps, 2, queries * group, dv)


@on_each_device
def test_the_fused_backward_pass_fits_wherever_there_are_matrices_of_its_type(record):
    for random, caps, length, eights in draws(record, 200 if record.kind == "cpu" else 20_000, 16):
        type = random.choice(["F16", "BF16"])
        has_matrices = not (path_rejection("coopmat", caps) or path_reluctance("coopmat", caps))
        if has_matrices and any(shape.operands == type for shape in caps.matrix_shapes):
            check_fits(plans.attention_backward(caps, type, length, 8 * eights), caps)
        else:
            with pytest.raises(vg.UnsupportedError):
                plans.attention_backward(caps, type, length, 8 * eights)


@on_each_device
@pytest.mark.parametrize("kib", [16, 32, 48])
def test_wide_heads_fit_little_shared_memory(record, kib):
    caps = configured(record, (), None, {"max_shared_memory": kib << 10})
    for d, dv in ((256, 256), (576, 512)):
        for format, queries in (("F16", 1), ("F16", 2048), ("F32", 2048), ("IQ4_NL", 1), ("Q8_0", 2048)):
            check_attention(plans.attention(caps, format, queries, 4096, d, dv), caps, 8, 4 * queries, dv)


@on_each_device
def test_append(record):
    for random, caps, batch, heads, tokens, sixteens in draws(record, 64, 16, 5000, 36):
        format, style = random.choice(list(KV_TYPES)), random.choice([None, "adjacent", "neox"])
        d = stored_length(format, 16 * sixteens)
        plan = plans.append(caps, format, batch, heads, tokens, d, style)
        check_fits(plan, caps)
        assert invocations(plan._dispatches[0]) * (32 if format in FORMATS else 8) >= 2 * batch * heads * tokens * d


@on_each_device
def test_the_small_operations(record):
    for random, caps, rows, width in draws(record, 4000, 200_000):
        for plan in plans.small_operations(caps, rows, width, random.choice(DENSE_FORMATS)):
            check_fits(plan, caps)
            first = plan._dispatches[0]
            elements_each = {"rope": 16, "merge_two": 1, "transpose": 64}.get(first.module, 8)
            for_a_row = first.constants["ROW_THREADS"] if first.module == "rms_norm" else width / elements_each
            assert invocations(first) >= rows * (first.threads if first.module == "penalize" else for_a_row), first
        format = random.choice(WEIGHT_FORMATS)
        for plan in plans.weight_passes(caps, format, rows, stored_length(format, width)):
            check_fits(plan, caps)


@on_each_device
def test_the_general_operations(record):
    for random, caps, rows, width in draws(record, 4000, 200_000):
        for plan in plans.general_operations(caps, rows, width, random.choice(DENSE_FORMATS)):
            check_fits(plan, caps)


def every_tiling(operation, caps, *arguments):
    """Each with its plan's real use of shared memory. Tuning can choose any of them."""
    for candidate in {each.tiling: each for each in operation(caps, *arguments)._choice.ranked}.values():
        with restricted(candidate=candidate):
            plan = operation(caps, *arguments)
        check_fits(plan, caps)
        yield candidate, shared_bytes(main_dispatch(plan), caps)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["nvidia-hopper", "radv-rdna3", "radv-gcn4", "anv-xe2", "moltenvk-m1", "lavapipe"])
def test_no_tiling_takes_more_shared_memory_than_the_planner_counts(name):
    caps = RECORDS[name]
    types = [("F32", format) for format in ("F16", "Q6_K", "IQ2_S", "TQ1_0", "INT8_G32_F32")]
    for (x_type, format), m in product([*types, ("E4M3", "E4M3"), ("I8", "I8"), ("I8", "INT2_ROW")], (4, 512)):
        operation = plans.linear if x_type == "F32" else plans.scaled_mm
        for candidate, real in every_tiling(operation, caps, format, m, 4096, 2048):
            assert real <= candidate.shared_bytes(Product(m, 4096, 2048, x_type, format), caps), (format, candidate)
    for format, *orders in product(("F16", "F32"), (False, True), (False, True)):
        problem = Product(512, 512, 2048, format, format, x_across=orders[0], w_across=orders[1])
        for candidate, real in every_tiling(plans.dense_matmul, caps, format, 1, 512, 512, 2048, *orders):
            assert real <= candidate.shared_bytes(problem, caps), (problem, candidate)
    for format, d in product(("F16", "F32", "IQ4_NL"), (96, 256)):
        problem = Problem(8, 2048, 512, d, d, format, format, k_terms=terms_for(format))
        for candidate, real in every_tiling(plans.attention, caps, format, 512, 512, d):
            counted = candidate.tiling.shared_bytes(problem, caps)
            assert real <= counted + SMALL_SHARED_BYTES, (format, candidate)


@pytest.mark.thorough
@pytest.mark.parametrize("path", ["plain", "matvec"])
def test_the_tiles_and_known_shapes_of_a_gpu_are_right(path):
    """A CPU driver is normally given neither."""
    w, x = random_weights("Q3_K", (256, 1024)), np.random.default_rng(0).standard_normal((3, 1024), np.float32)
    with vg.Device() as device:
        device._caps, device._poison = dataclasses.replace(device.caps, kind="discrete"), True
        weights = vg.asarray(w, device=device)
        with restricted(splits=1):
            candidates = vg.explain(vg.linear, x, weights, path=path)._choice.ranked
        assert len(candidates) > 2
        for candidate in candidates:
            with restricted(candidate=candidate):
                assert reference.row_error(vg.linear(x, weights), reference.linear(x, w)) < 1e-5, candidate
