"""Serving the modules of `paths` to Python's import system. Each name is loaded on first use."""

import importlib
import importlib.abc
import importlib.metadata
import os
import pkgutil
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from zerocore import __version__
from zerocore.compat.paths import COMMANDS, MIRRORS, MODULES, NAMES, WITHOUT_TORCH
from zerocore.log import is_first_rank, logger

_SAID_VARIABLE = "ZEROCORE_ALIAS_ANNOUNCED"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers for every path under `deepspeed.`, so that none reaches an installed DeepSpeed."""

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith("deepspeed."):
            return None
        if fullname.endswith(".__main__") and fullname.rpartition(".")[0] in COMMANDS:
            return ModuleSpec(fullname, self, origin=fullname)
        if fullname not in MODULES:
            # Without `name=`, or `from deepspeed import x` would swap this message for its own.
            raise ModuleNotFoundError(_not_served(fullname))
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(
            __getattr__=partial(_look_up, module.__name__),
            __all__=list(NAMES.get(module.__name__, ())),
        )

    def get_code(self, fullname: str) -> CodeType:
        """What `python -m` runs."""
        command = COMMANDS[fullname.rpartition(".")[0]]
        source = f"import pkgutil, sys; sys.exit(pkgutil.resolve_name({command!r})())"
        return compile(source, fullname, "exec")


def serve() -> None:
    """Fill the shim's `deepspeed` module, which is being imported, and say so once in a job."""
    finder, root = _Finder(), sys.modules["deepspeed"]
    sys.meta_path.insert(0, finder)
    finder.exec_module(root)
    version = importlib.metadata.version("deepspeed")
    vars(root).update(__version__=version)
    if is_first_rank() and _SAID_VARIABLE not in os.environ:
        os.environ[_SAID_VARIABLE] = "1"  # For data loader workers and other children.
        logger.info("`import deepspeed` gives zerocore %s, as DeepSpeed %s.", __version__, version)


def _look_up(path: str, name: str) -> Any:
    if f"{path}.{name}" in MODULES:
        return importlib.import_module(f"{path}.{name}")
    if not name.startswith("__") and not path.startswith(WITHOUT_TORCH):
        importlib.import_module("zerocore.compat.added").add_names()
    if name in NAMES.get(path, ()):
        return pkgutil.resolve_name(NAMES[path][name])
    if path in MIRRORS and not name.startswith("__"):
        mirrored = importlib.import_module(MIRRORS[path])
        if hasattr(mirrored, name):
            return getattr(mirrored, name)
    raise AttributeError(_not_served(f"{path}.{name}"))


def _not_served(path: str) -> str:
    return (
        f"In this job `deepspeed` is zerocore, which does not provide {path}. Remove its use, or "
        "launch with --no_deepspeed_alias to get an installed DeepSpeed."
    )
