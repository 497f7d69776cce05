"""Which conformance cases pytest runs on a CPU driver, where each pipeline takes seconds to compile."""

PRODUCTS = ("linear", "matmul", "moe_linear")
MAIN_FORMATS = ("Q4_0", "F16", "F32")  # the others differ from these only in how they decode


def is_quick(case):
    kernel = case.route.kernel or ""
    if case.rare or kernel == "attention_coopmat":  # which takes 8 s for each pipeline
        return False
    if (case.operation, case.name) == ("linear", "ragged"):
        return case.format in (*MAIN_FORMATS, "Q4_K")
    if case.operation in PRODUCTS:
        if case.route.path in ("plain", None):
            return case.format in MAIN_FORMATS
        return case.format == "Q4_0" and case.operation != "matmul" and kernel != "matmul_coopmat"
    if kernel == "attention_direct":
        return case.format == "F16" and case.name.startswith(("causal", "window"))
    if case.operation in ("attention", "KVCache"):
        return case.format in ("F16", "Q8_0")
    return case.operation != "dequantize" or case.format in (*MAIN_FORMATS, "Q4_K", "INT2_ROW")


def is_thorough(case):
    """With the quick ones: every format on every path, and the direct kernels' cases."""
    kernel = case.route.kernel or ""
    if case.rare:
        return False
    if (case.operation, case.name) == ("linear", "ragged"):
        return kernel != "matmul_coopmat" or case.format in (*MAIN_FORMATS, "Q4_K", "TQ1_0")
    if kernel == "attention_coopmat":
        return case.format == "F16" and case.name == "causal"
    if kernel == "attention_direct" and case.format == "F32":  # whose split operands take 20 s for each pipeline
        return case.name == "hidden-by-mask"
    if case.operation in ("attention", "KVCache") and not kernel:
        return case.format in ("F16", "F32", "Q8_0", "Q4_0")
    return kernel.endswith("_direct") or is_quick(case)
