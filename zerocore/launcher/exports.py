"""The environment variables that follow a job to its nodes."""

import os
import re
from pathlib import Path

from zerocore.errors import ConfigError
from zerocore.launcher.hosts import read_lines
from zerocore.log import logger

ENVIRONMENT_FILE = ".deepspeed_env"

_FORWARDED_PREFIXES = (
    "NCCL",
    "GLOO_",
    "TORCH_GLOO_",
    "PYTHON",
    "MV2",
    "UCX",
    "MLFLOW",
    "ZEROCORE_",
    "DS_ACCELERATOR",
)


def startup_variables(exports: dict[str, str]) -> dict[str, str]:
    """Those that a node's launcher needs before it runs, to find zerocore and torch."""
    return {k: v for k, v in exports.items() if k.startswith("PYTHON") or k == "LD_LIBRARY_PATH"}


def collect_exports() -> dict[str, str]:
    """The forwarded variables, overridden by `.deepspeed_env` at home and then in this folder."""
    exports = {k: v for k, v in os.environ.items() if k.startswith(_FORWARDED_PREFIXES)}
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
    variables = {}
    for place, line in read_lines(path):
        assignment = re.fullmatch(r"""(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(["']?)([^\0]*)\2""", line)
        if not assignment:
            # The line is not shown, since such files hold tokens.
            raise ConfigError(f"{place}: expected NAME=VALUE.")
        variables[assignment[1]] = assignment[3]
    return variables
