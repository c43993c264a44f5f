"""`python -m zerocore` is the `zerocore` command."""

import sys

from zerocore.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
