"""Configs that offload to a folder, and what a process has there."""

import contextlib
import errno
import os
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from tests.parity import config_for

#: A stage, and the devices of the optimizer and of the parameters.
LAYOUTS = [
    (1, "nvme", "none"),
    (2, "nvme", "none"),
    (3, "nvme", "none"),
    (3, "nvme", "cpu"),
    (3, "nvme", "nvme"),
    (3, "cpu", "nvme"),
    (3, "none", "nvme"),
]
BOTH = (3, "nvme", "nvme")


def config_on(folder, stage, state, weights, gas=1, zero=None, **top_level):
    """Its tiles are so short that they cut a toy model's parameters."""
    offloads = {
        "offload_optimizer": {"device": state, "nvme_path": str(folder)},
        "offload_param": {"device": weights, "nvme_path": str(folder)},
    }
    return config_for(stage, gas, {"sub_group_size": 48, **offloads, **(zero or {})}, **top_level)


def open_files(folder):
    """This process's descriptors of files in `folder`, as paths."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{folder}/"):
                found.append(link)
    return found


def bytes_held(folder):
    return sum(512 * link.stat().st_blocks for link in open_files(folder))


def failing(call, rank=1, after=0):
    """A block in which one rank's `os.preadv` or `os.pwritev` fails, after some calls."""
    real, calls = getattr(os, call), iter(range(after))

    def fail(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*arguments)

    return mock.patch.object(os, call, fail if dist.get_rank() == rank else real)
