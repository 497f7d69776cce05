from gguf import GGMLQuantizationType

from tests.weights.gguf_mutants import survey


def test_a_damaged_file_gives_a_right_product_or_a_clear_error(tmp_path):
    # Each further format that has a kernel would cost its compilation. Q8_1 has none, and 4 is no format.
    type_ids = [4, *(GGMLQuantizationType[name] for name in ("F16", "Q4_0", "Q8_0", "Q8_1", "I8", "I64"))]
    counts = survey(tmp_path, range(300), type_ids)
    assert counts["multiplied"] > 200
    assert counts["refused by load_gguf"] > 100
    assert counts["empty"]
