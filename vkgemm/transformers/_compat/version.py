"""Refuses a transformers that is missing or too old, by name."""

import sys

try:
    import transformers
except ModuleNotFoundError:
    advice = "Python 3.11 or later" if sys.version_info < (3, 11) else '`pip install ".[torch]"` in vkgemm\'s clone'
    raise ModuleNotFoundError(f"vkgemm.transformers needs transformers, and so {advice}", name="transformers") from None

OLDEST = (5, 27)
if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
    raise ImportError(
        f"vkgemm.transformers needs transformers {OLDEST[0]}.{OLDEST[1]} or later, not {transformers.__version__}"
    )
