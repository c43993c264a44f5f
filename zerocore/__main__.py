"""`python -m zerocore` is the `zerocore` command."""

import sys

from zerocore.launcher.cli import main

if __name__ == "__main__":
    sys.exit(main())
