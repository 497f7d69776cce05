"""`python -m examples.llama "prompt"`."""

import sys

try:
    from examples.llama.cli import main
except ModuleNotFoundError as error:
    sys.exit(f"error: {error}. Install the example's dependencies with: pip install '.[llama]'")

sys.exit(main())
