"""The five kernel paths, and why a device cannot take one."""

from vkgemm._core.caps import Caps, MatrixShape
from vkgemm._core.quirks import quirk_against

PATHS = ("coopmat2", "coopmat", "packed", "plain", "matvec")
FLOAT16_PATHS = PATHS[:3]  # these narrow their operands
LANELESS_PATHS = ("packed", "plain")  # their kernels give the same result at any subgroup size
_NEEDS = {
    "coopmat2": ("coopmat2", "coopmat", "float16", "subgroup_ops"),
    "coopmat": ("coopmat", "float16", "subgroup_ops"),
    "packed": ("float16", "subgroup_ops"),
    "plain": (),
    "matvec": ("subgroup_ops",),
}


def path_rejection(path: str, caps: Caps) -> str | None:
    return next(filter(None, (_feature_rejection(feature, caps) for feature in _NEEDS[path])), None)


def path_reluctance(path: str, caps: Caps) -> str | None:
    """Why a path that works is taken only when it is asked for."""
    return quirk_against(f"fast_{path}", caps)


def byte_products_obstacle(caps: Caps) -> str | None:
    """Why rounding operands to bytes cannot run, or would gain nothing."""
    if not (caps.fast_integer_dot or (caps.integer_dot and caps.kind == "cpu")):
        return "it has no instruction for integer dot products"
    if caps.kind != "cpu" and not (path_rejection("coopmat", caps) or path_reluctance("coopmat", caps)):
        return "its float16 matrices are faster, and more exact"
    return path_rejection("packed", caps)


def largest_matrix_shape(caps: Caps, sums: str) -> MatrixShape | None:
    """The shape that the `*_coopmat` kernels use: of int8 operands for "I32" sums, and otherwise of float16."""
    operands, depths = ("I8", (8, 16, 32, 64)) if sums == "I32" else ("F16", (8, 16))
    usable = [
        shape
        for shape in caps.matrix_shapes
        if (shape.operands, shape.sums) == (operands, sums) and {shape.m, shape.n} <= {8, 16} and shape.k in depths
    ]
    return max(usable, key=lambda shape: shape.m * shape.n * shape.k, default=None)


def has_bfloat_matrices(caps: Caps) -> bool:
    """Of the same shape as its float16 ones."""
    shape = largest_matrix_shape(caps, "F32")
    return shape is not None and shape._replace(operands="BF16") in caps.matrix_shapes


def shape_constants(caps: Caps, sums: str) -> dict[str, int]:
    shape = largest_matrix_shape(caps, sums)
    assert shape is not None
    return {"SHAPE_M": shape.m, "SHAPE_N": shape.n, "SHAPE_K": shape.k}


def check_path(op: str, path: object) -> None:
    if path is not None and path not in PATHS:
        raise ValueError(f"{op}: path must be None or one of {', '.join(map(repr, PATHS))}, not {path!r}")


def _feature_rejection(feature: str, caps: Caps) -> str | None:
    if feature in caps.disabled:
        return f"{feature} is disabled"
    if feature == "coopmat2" and caps.coopmat2_missing:
        return f"the device lacks {', '.join(caps.coopmat2_missing)}"
    if feature == "coopmat":
        if not any(shape.operands == "F16" and shape.sums == "F32" for shape in caps.matrix_shapes):
            return "the device has no float16 matrices with float32 sums (VK_KHR_cooperative_matrix)"
        if not caps.full_subgroups:
            return "the device lacks computeFullSubgroups"
    if feature == "float16" and not caps.float16:
        return "the device lacks float16 arithmetic"
    if feature == "subgroup_ops" and not caps.subgroup_ops:
        return "the device lacks subgroup arithmetic and shuffles"
    return quirk_against(feature, caps)
