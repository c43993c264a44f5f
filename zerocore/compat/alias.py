"""The environment of a process in which `import deepspeed` is zerocore.

Libraries look for the package and for its installed version before they import it, and child
processes must find both too. So the shim goes on PYTHONPATH, where an import hook would not do.
"""

import os
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from zerocore.cache import cache_directory
from zerocore.errors import ConfigError

SHIM = Path(__file__).with_name("shim")
VERSION_VARIABLE = "ZEROCORE_DEEPSPEED_VERSION"


def with_alias(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environment` in which the module and the command `deepspeed` are zerocore."""
    result = without_alias(environment)
    version = result.get(VERSION_VARIABLE)
    folders = [_declare_version(version), SHIM] if version else [SHIM]
    result["PYTHONPATH"] = _join(*folders, result.get("PYTHONPATH"))
    result["PATH"] = _join(SHIM / "bin", result.get("PATH", os.defpath))
    result["ZEROCORE_PYTHON"] = sys.executable
    return result


def without_alias(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environment` without what an outer `with_alias` added to its paths."""
    ours = (str(SHIM), str(_versions_folder()))
    result = dict(environment)
    for name in {"PYTHONPATH", "PATH"} & result.keys():
        entries = result[name].split(os.pathsep)
        result[name] = os.pathsep.join(entry for entry in entries if not entry.startswith(ours))
    return result


def _declare_version(version: str) -> Path:
    """A folder whose only content says that this version of DeepSpeed is installed."""
    if not re.fullmatch(r"\d+(\.\d+)*[\w.+]*", version):
        raise ConfigError(f"{VERSION_VARIABLE} is {version!r}. Give a version such as 0.15.4.")
    info = _versions_folder() / version / f"deepspeed-{version}.dist-info"
    try:
        if not (info / "METADATA").exists():
            info.mkdir(parents=True, exist_ok=True)
            # By rename, since other nodes may share the cache and be reading.
            with tempfile.NamedTemporaryFile("w", dir=info, delete=False) as draft:
                draft.write(f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {version}\n")
            os.replace(draft.name, info / "METADATA")
    except OSError as error:
        raise ConfigError(
            f"{VERSION_VARIABLE} needs a file in the cache: {error}. Set ZEROCORE_CACHE_DIR to a "
            "folder that you can write to."
        ) from error
    return info.parent


def _versions_folder() -> Path:
    return cache_directory().absolute() / "deepspeed-versions"


def _join(*entries: Path | str | None) -> str:
    return os.pathsep.join(str(entry) for entry in entries if entry)
