"""What offload adds: the optimizer's copy of the weights, and the check that the host has room."""

import socket

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.comm.control import Control
from zerocore.errors import ZerocoreError
from zerocore.zero.edits import Edits, checksum
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import PARAM, PARAM_COPY, Store, Tier


class ParamCopy:
    """Keeps a store's PARAM_COPY and PARAM alike, across the host and the device."""

    def __init__(self, store: Store, edits: Edits) -> None:
        self._store, self._edits = store, edits
        self._goes_to_host = store.tier(PARAM) is Tier.HOST
        self._write_back: Event | None = None
        store[PARAM_COPY].copy_(store.shard(PARAM))
        self._fingerprint = self._take_fingerprint()

    def adopt_edits(self) -> None:
        """Copy the parameters again, if the script has edited them."""
        # The comparison and the copy each wait for the device, and so for the last write-back.
        count, total = fingerprint = self._take_fingerprint()
        if count != self._fingerprint[0] or not torch.equal(total, self._fingerprint[1]):
            self._store[PARAM_COPY].copy_(self._store.shard(PARAM))
            self._fingerprint = fingerprint

    def write_back(self) -> None:
        """Start copying what the optimizer wrote to the parameters, unless that is under way."""
        if self._write_back is None:
            copy = host_copies().to_host if self._goes_to_host else host_copies().to_device
            self._write_back = copy(self._store.shard(PARAM), self._store[PARAM_COPY])

    def wait_for_write_back(self) -> None:
        """Have the parameter shard hold what the optimizer wrote."""
        assert self._write_back is not None
        self._write_back.synchronize() if self._goes_to_host else self._write_back.wait()
        self._write_back = None
        self._fingerprint = self._take_fingerprint()

    def _take_fingerprint(self) -> tuple[int, torch.Tensor]:
        """Changes when the script edits the weights, and costs no transfer."""
        return self._edits.total(), checksum(self._store.shard(PARAM))


def check_host_memory(control: Control, needed: int, reusable: int) -> None:
    """Raise on all ranks if the ranks of some host would offload more than it has free.

    `reusable` is how many bytes this rank is about to free there.
    """
    mine = (socket.gethostname(), needed, reusable, get_accelerator().available_host_memory())
    reports = list(control.all_gather_object(mine).values())
    for host in dict.fromkeys(report[0] for report in reports):
        needs, reused, seen = zip(*(r[1:] for r in reports if r[0] == host), strict=True)
        if sum(needs) > (free := min(seen) + sum(reused)):
            raise ZerocoreError(
                f"Offload needs {sum(needs) / 2**30:.2f} GiB of host memory on {host}, for "
                f"{len(needs)} rank(s), but only {free / 2**30:.2f} GiB are free. Use more hosts, "
                "offload less, or train fewer parameters; `zerocore plan` compares the options."
            )
