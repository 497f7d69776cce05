"""`python -m vkgemm` is the `vkgemm` command."""

import sys

from vkgemm._cli import main

if __name__ == "__main__":
    sys.exit(main())
