import pytest

pytest.importorskip(
    "transformers", reason="this folder builds tokenizers, which needs transformers, and so Python 3.11"
)
