"""Where zerocore keeps files that it can make again."""

import os
from pathlib import Path


def cache_directory() -> Path:
    """ZEROCORE_CACHE_DIR, or zerocore's folder in the user's cache. It may not exist yet."""
    if named := os.environ.get("ZEROCORE_CACHE_DIR"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "zerocore"
