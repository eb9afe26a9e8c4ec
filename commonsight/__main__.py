"""`python -m commonsight` is the same as `commonsight`."""

import sys

from commonsight.cli import main

if __name__ == "__main__":
    sys.exit(main())
