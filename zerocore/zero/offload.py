"""Buckets whose optimizer state, weights, or both live in host memory."""

import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.comm.coordinator import Coordinator
from zerocore.comm.group import Transfer
from zerocore.errors import ZerocoreError
from zerocore.op_builder import Part, Unpacked, ops_for
from zerocore.zero.bucket import Bucket
from zerocore.zero.host_copies import host_copies
from zerocore.zero.plan import BucketPlan

_OPTIMIZER_STATES = 2  # Adam's moments.


def bucket_class(plan: BucketPlan) -> type[Bucket]:
    """The kind of bucket that a plan calls for."""
    if plan.offload.state and not plan.offload.gradient:
        return ZenFlowBucket
    return OffloadedBucket if plan.offload.state or plan.offload.weights else Bucket


class OffloadedBucket(Bucket):
    """Gradients stream to the host during backward, and weights back after their update.

    Where the optimizer and the kept weights are on different sides, the optimizer writes a
    *mirror* of the owned weights. In fp32 that is the master itself.
    """

    def __init__(self, *arguments: Any) -> None:
        self._downloads: deque[tuple[Event, torch.Tensor | None]] = deque()
        self._mirror: torch.Tensor | None = None
        self._publication: Event | None = None
        super().__init__(*arguments)
        self._fingerprint = self._take_fingerprint()

    def _allocate(self, gradient_dtype: torch.dtype) -> None:
        plan, offload = self.weights.plan, self.weights.plan.offload
        self.updated_weights = self.owned_weights
        if offload.state != offload.weights:
            self._mirror = self.updated_weights = self._empty(plan.dtype, offload.state)
            self._mirror.copy_(self.owned_weights)
        self.master = self.updated_weights.to(plan.master_dtype)
        self.gradient = self._empty(gradient_dtype, offload.gradient)

    def add_gradient(self, parts: Sequence[Part]) -> None:
        if not self.weights.plan.offload.gradient:
            return super().add_gradient(parts)
        total = parts[0]
        if len(parts) > 1 or isinstance(total, Unpacked) or self.group.reads_peers_directly:
            total = self._empty(self.gradient.dtype, on_host=False)
            self.note_sent(ops_for(total.device).accumulate(total, parts, True))
        self.finish_gradient()
        if self._is_empty and total.dtype == self.gradient.dtype:
            self._downloads.append((host_copies().to_host(self.gradient, total), None))
            self._is_empty = False
        else:
            pinned = self.weights.plan.offload.pin_state
            landing = get_accelerator().empty_host(len(total), total.dtype, pinned, transient=True)
            self._downloads.append((host_copies().to_host(landing, total), landing))
        return None

    def finish_gradient(self) -> None:
        while self._downloads:
            event, landing = self._downloads.popleft()
            event.synchronize()
            if landing is not None:
                super().add_gradient([landing])

    def settle(self) -> None:
        super().settle()
        if self._mirror is None:
            return
        # The comparison and the copy each wait for the device, and so for the mirror's upload.
        versions, checksum = fingerprint = self._take_fingerprint()
        if versions != self._fingerprint[0] or not torch.equal(checksum, self._fingerprint[1]):
            self._mirror.copy_(self.owned_weights)
            self._fingerprint = fingerprint

    def start_publishing(self) -> None:
        if self._mirror is not None and self._publication is None:
            copies = host_copies()
            copy = copies.to_device if self.weights.plan.offload.state else copies.to_host
            self._publication = copy(self.owned_weights, self._mirror)

    def finish_publishing(self) -> None:
        if self._publication is not None:
            on_host = self.weights.plan.offload.weights
            self._publication.synchronize() if on_host else self._publication.wait()
            self._publication = None
            self._fingerprint = self._take_fingerprint()

    def start_refresh(self) -> Transfer:
        if not self.weights.plan.offload.weights or self.refresh_group.size == 1:
            return super().start_refresh()
        # Only the device is connected to the other ranks.
        group, kept = self.refresh_group.through_backend(), self.weights.kept
        shard = self.owned_weights.to(group.device, copy=True)
        (whole,) = group.start_gather(group.empty(kept.numel(), kept.dtype), shard, {}).finish()
        return Transfer([kept.copy_(whole)])

    def _take_fingerprint(self) -> tuple[int, torch.Tensor]:
        """Changes when the script edits the weights, and costs no transfer."""
        return self.weights.edit_count(), self.owned_weights.view(torch.int64).sum()

    def _empty(self, dtype: torch.dtype, on_host: bool) -> torch.Tensor:
        numel = self.owned_weights.numel()
        if on_host:
            return get_accelerator().empty_host(numel, dtype, self.weights.plan.offload.pin_state)
        return torch.empty(numel, dtype=dtype, device=self.group.device)


class ZenFlowBucket(OffloadedBucket):
    """The master is on the host, but the gradient stays on the device and there is no mirror.

    ZenFlow moves the parts of both that it needs, and reads the gradient during the next forward.
    """

    def _allocate(self, gradient_dtype: torch.dtype) -> None:
        self.updated_weights = self.owned_weights
        self.master = self.empty_master().copy_(self.owned_weights)
        self.gradient = self._empty(gradient_dtype, on_host=False)
        #: The narrowest dtype that is known to hold `gradient` exactly.
        self.lossless_dtype = gradient_dtype
        self._wait_for_reader: Callable[[], None] | None = None
        self._edit_count = self.weights.edit_count()

    def empty_master(self) -> torch.Tensor:
        """A host buffer like `master`."""
        return self._empty(self.weights.plan.master_dtype, on_host=True)

    def lend_gradient(self, wait_for_reader: Callable[[], None]) -> None:
        """Leave the elements of `gradient` as they are until that function has returned."""
        self._wait_for_reader = wait_for_reader

    def take_note_of_edits(self) -> bool:
        """Whether autograd has seen an edit of the weights since the last call."""
        before, self._edit_count = self._edit_count, self.weights.edit_count()
        return before != self._edit_count

    def add_gradient(self, parts: Sequence[Part]) -> None:
        self._reclaim_gradient()
        is_copy = self._is_empty and len(parts) == 1
        is_narrower = parts[0].dtype.itemsize < self.gradient.dtype.itemsize
        self.lossless_dtype = parts[0].dtype if is_copy and is_narrower else self.gradient.dtype
        super().add_gradient(parts)

    def mark_used(self, index: int) -> None:
        self._reclaim_gradient()
        self.lossless_dtype = self.gradient.dtype
        super().mark_used(index)

    def settle(self) -> None:
        self._reclaim_gradient()
        super().settle()

    def _reclaim_gradient(self) -> None:
        if self._wait_for_reader is not None:
            self._wait_for_reader()
            self._wait_for_reader = None


def host_bytes(plans: Sequence[BucketPlan]) -> int:
    """What offload puts in one rank's host memory, with Adam and fp32 gradients."""
    total = 0
    for plan in plans:
        if plan.offload.weights:
            total += plan.numel // plan.sharding.weight_shards * plan.dtype.itemsize
        if plan.offload.state and plan.is_trained:
            total += plan.numel // plan.sharding.state_shards * _state_bytes_per_element(plan)
    return total


def _state_bytes_per_element(plan: BucketPlan) -> int:
    offload, is_narrow = plan.offload, plan.dtype != plan.master_dtype
    has_master = is_narrow or not offload.weights or not offload.gradient
    has_mirror = is_narrow and not (offload.weights and offload.gradient)
    # The gradient, or ZenFlow's sum of them. With overlap there is a second sum, and master.
    wide_copies = has_master + _OPTIMIZER_STATES + 1 + 2 * offload.overlap
    return wide_copies * plan.master_dtype.itemsize + has_mirror * plan.dtype.itemsize


def check_host_memory(world: Coordinator, plans: Sequence[BucketPlan]) -> None:
    """Raise on all ranks if the ranks of some host would offload more than it has free."""
    mine = (socket.gethostname(), host_bytes(plans), get_accelerator().available_host_memory())
    reports = list(world.meet("initialize", mine).values())
    for host in dict.fromkeys(name for name, _, _ in reports):
        needs = [need for name, need, _ in reports if name == host]
        free = min(free for name, _, free in reports if name == host)
        if sum(needs) > free:
            raise ZerocoreError(
                f"Offload needs {sum(needs) / 2**30:.2f} GiB of host memory on {host}, for "
                f"{len(needs)} rank(s), but only {free / 2**30:.2f} GiB are free. Use more hosts, "
                "offload less, or train fewer parameters; `zerocore plan` compares the options."
            )
