"""Which conformance cases the quick tests run on a CPU driver, where each pipeline takes seconds to compile."""

PRODUCTS = ("linear", "matmul", "moe_linear")
MAIN_FORMATS = ("Q4_0", "F16", "F32")  # the others differ from these only in how they decode


def is_quick(case):
    kernel = case.route.kernel or ""
    if case.rare:
        return False
    if (case.operation, case.name) == ("linear", "ragged"):  # every format on every path
        return kernel != "matmul_coopmat" or case.format in (*MAIN_FORMATS, "Q4_K", "TQ1_0")
    if case.operation in PRODUCTS:
        if case.route.path in ("plain", None):
            return case.format in MAIN_FORMATS
        return case.format == "Q4_0" and case.operation != "matmul" and kernel != "matmul_coopmat"
    if kernel.startswith("attention"):
        return case.format == "F16" and case.name.startswith(("ragged", "causal", "lk", "window"))
    if case.operation in ("attention", "KVCache"):
        return case.format in ("F16", "F32", "Q8_0", "Q4_0")
    return case.operation != "dequantize" or case.format in (*MAIN_FORMATS, "Q4_K", "INT2_ROW")
