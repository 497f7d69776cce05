"""Which conformance cases pytest runs on a CPU driver, where each pipeline takes seconds to compile."""

PRODUCTS = ("linear", "matmul", "moe_linear")
MAIN_FORMATS = ("Q4_0", "F16", "F32")  # the others differ from these only in how they decode


def is_rare(case):
    """Of the widest heads, only float16 ones compile in under 15 s."""
    return case.rare or (case.name.startswith("d512") and (case.format, case.name) != ("F16", "d512"))


def is_quick(case):
    kernel = case.route.kernel or ""
    if is_rare(case) or kernel == "attention_coopmat":  # which takes 8 s for each pipeline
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
    """With the quick ones: every format on every path, the direct product's cases, and some of direct attention's."""
    kernel = case.route.kernel or ""
    if is_rare(case):
        return False
    if (case.operation, case.name) == ("linear", "ragged"):
        return kernel != "matmul_coopmat" or case.format in (*MAIN_FORMATS, "Q4_K", "TQ1_0")
    if kernel == "attention_coopmat":
        return case.format == "F16" and case.name == "causal"
    if kernel == "attention_direct" and case.operation == "attention":  # 5 s for each pipeline, or 20 s past F16
        return is_quick(case) or (case.format == "F16" and case.name.startswith(("every-option", "paged", "lq1")))
    if case.operation in ("attention", "KVCache") and not kernel:
        return case.format in ("F16", "F32", "Q8_0", "Q4_0")
    return kernel.endswith("_direct") or is_quick(case)
