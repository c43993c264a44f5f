"""The environment variables that follow a job to its nodes."""

import os
import re
from pathlib import Path

from zerocore.errors import ConfigError
from zerocore.launcher.hosts import read_lines
from zerocore.log import logger

ENVIRONMENT_FILE = ".deepspeed_env"
_MAX_LINE_BYTES = 131_071  # Linux starts no program with a longer variable.
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"

FORWARDED_PREFIXES = [
    "NCCL",
    "GLOO_",
    "TORCH_GLOO_",
    "PYTHON",
    "MV2",
    "UCX",
    "MLFLOW",
    "ZEROCORE_",
    "DS_ACCELERATOR",
]


def startup_variables(exports: dict[str, str]) -> dict[str, str]:
    """Those that a node's launcher needs before it runs, to find zerocore and torch."""
    return {k: v for k, v in exports.items() if k.startswith("PYTHON") or k == "LD_LIBRARY_PATH"}


def collect_exports() -> dict[str, str]:
    """The forwarded variables, overridden by `.deepspeed_env` at home and then in this folder."""
    exports = {k: v for k, v in os.environ.items() if k.startswith(tuple(FORWARDED_PREFIXES))}
    name = os.environ.get("DS_ENV_FILE")
    places = dict.fromkeys(
        folder / (name or ENVIRONMENT_FILE) for folder in (Path.home(), Path.cwd())
    )
    files = [path for path in places if os.path.isfile(path)]
    if name and not files:
        raise ConfigError(f"DS_ENV_FILE names {name}, which is neither here nor in {Path.home()}.")
    for path in files:
        variables = _read_variables(path)
        logger.info("Setting from %s: %s", path, ", ".join(variables) or "nothing")
        exports |= variables
    return exports


def _read_variables(path: Path) -> dict[str, str]:
    """No error shows a line, since such files hold tokens."""
    variables = {}
    for place, line in read_lines(path):
        assignment = re.fullmatch(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=(.*)", line)
        if not assignment:
            raise ConfigError(f"{place}: expected NAME=VALUE.")
        if len(line.encode()) > _MAX_LINE_BYTES:
            raise ConfigError(
                f"{place} is over the limit of {_MAX_LINE_BYTES:,} bytes. Put the value in a file."
            )
        # A rank gets the file's bytes, whatever the locale.
        variables[assignment[1]] = os.fsdecode(_value(place, assignment[2]).encode())
    return variables


def _value(place: str, text: str) -> str:
    """Without its quotes, and without a comment, which begins with a space and #."""
    if quoted := re.fullmatch(r"""(["'])(.*?)\1(?:\s*#.*)?""", text.lstrip()):
        return quoted[2]
    value = re.split(r"\s#", text, maxsplit=1)[0].strip()
    if value.startswith(("'", '"')) and value[0] not in value[1:]:
        raise ConfigError(f"{place}: the quote is not closed. Keep the value on one line.")
    if value.startswith(tuple(_CURLY_QUOTES)) and value.endswith(tuple(_CURLY_QUOTES)):
        raise ConfigError(f"{place}: the value is in curly quotes. Use straight ones.")
    return value
