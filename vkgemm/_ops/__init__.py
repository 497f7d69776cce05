"""The public operations. Each describes a call; `call.py` plans and runs it."""
