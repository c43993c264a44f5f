"""What all ranks settle together about their disks: that there is room, and that none failed."""

import os
import shutil
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from zerocore.comm.control import Control
from zerocore.errors import DiskError
from zerocore.zero.disk.failures import putting_off
from zerocore.zero.disk.file import DiskFile, finish_writes
from zerocore.zero.store import Buffer, Tier


@contextmanager
def failing_together(control: Control, uses_disk: bool = True) -> Iterator[None]:
    """A block after which all ranks raise if a transfer failed on any; see Note [Disk errors]."""
    if not uses_disk:
        yield
        return
    with putting_off() as errors:
        yield
    finish_writes()

    def report() -> None:
        if errors:
            raise DiskError(errors[0])

    Control(control.call, control.dimensions, DiskError).run(report)


def check_disk_space(control: Control, needed: Iterable[Buffer], freed: Iterable[Buffer]) -> None:
    """Raise on all ranks if those on some disk need more than it has free, or will have."""
    sizes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for kind, buffers in (("needed", needed), ("freed", freed)):
        for buffer in (each for each in buffers if each.tier is Tier.DISK):
            sizes[buffer.folder][kind] += buffer.nbytes

    def describe(folder: str) -> tuple[tuple[str, int], str, int, int, int]:
        path = DiskFile.in_folder(folder).folder  # Which shows that a file can be made.
        disk, free = (socket.gethostname(), os.stat(path).st_dev), shutil.disk_usage(path).free
        return disk, path, sizes[folder]["needed"], sizes[folder]["freed"], free

    control = Control(control.call, control.dimensions, DiskError)
    by_disk = defaultdict(list)
    for rank, reports in control.run_and_gather(lambda: list(map(describe, sizes))).items():
        for disk, *figures in reports:
            by_disk[tuple(disk)].append((rank, *figures))
    for (host, _), sharers in by_disk.items():
        ranks, paths, needs, reused, seen = zip(*sharers, strict=True)
        if sum(needs) > (free := min(seen) + sum(reused)):
            raise DiskError(
                f"NVMe offload needs {sum(needs) / 2**30:.2f} GiB in {paths[0]} on {host}, for "
                f"{len(set(ranks))} rank(s), but only {free / 2**30:.2f} GiB are free. Make room, "
                "name a larger disk in nvme_path, or use more hosts."
            )
