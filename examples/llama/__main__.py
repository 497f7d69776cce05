"""`python -m examples.llama "prompt"`."""

import os
import sys

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it warns that torch is missing

try:
    from examples.llama.cli import main
except ModuleNotFoundError as error:
    sys.exit(f'error: {error}. Install the example\'s dependencies with: pip install ".[llama]"')

sys.exit(main())
