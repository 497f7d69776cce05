"""Refuses a PyTorch that is missing or too old, by name."""

try:
    import torch
except ModuleNotFoundError:
    advice = 'vkgemm.torch needs PyTorch: run `pip install ".[torch]"` in vkgemm\'s clone'
    raise ModuleNotFoundError(advice, name="torch") from None

OLDEST = "2.11"
if torch.__version__ < OLDEST:  # which compares as a version
    raise ImportError(f"vkgemm.torch needs PyTorch {OLDEST} or later, not {torch.__version__}")
