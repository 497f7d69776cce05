import pytest

pytest.importorskip("transformers", reason="reading a checkpoint's config needs transformers, and so Python 3.11")
