"""The entry point: a subcommand if the first word names one, and otherwise a launch."""

import importlib
import sys

from zerocore.errors import ZerocoreError
from zerocore.launcher.launch import launch
from zerocore.launcher.options import parse_options
from zerocore.log import logger

# Each is a module of this package with `main(argv: list[str]) -> int`, imported when it is used.
SUBCOMMANDS = {
    "report": "show the machine, the versions and each op's implementation",
    "check": "validate a config without starting ranks",
    "exec": "run a command in which `import deepspeed` is zerocore",
    "plan": "predict the memory that a job needs",
    "export": "write a checkpoint's weights as one model",
    "convert": "turn a DeepSpeed checkpoint into zerocore's format",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0] in SUBCOMMANDS:
            return importlib.import_module(f"zerocore.cli.{argv[0]}").main(argv[1:])
        return launch(parse_options(argv, SUBCOMMANDS))
    except ZerocoreError as error:
        logger.error("%s", error)
        return 2
