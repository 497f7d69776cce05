import pytest

pytest.importorskip("transformers", reason="the Llama example needs transformers, and so Python 3.11")
