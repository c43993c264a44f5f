"""The selected elements of one bucket, which the device updates at every step."""

from collections.abc import Sequence

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.op_builder import AdamSegment, AdamSettings, ops_for
from zerocore.op_builder.columns import ColumnMap
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.staging import gather, scatter
from zerocore.zero.bucket import Bucket
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import GRAD, MASTER, PARAM, Tier


class DeviceSide:
    """Packed copies of the selected elements' master and moments."""

    def __init__(
        self,
        bucket: Bucket,
        selections: Sequence[Selection],
        whole: Sequence[torch.Tensor],
        offload: bool,
    ) -> None:
        """`whole` is the master and both moments, on the host and in the bucket's order."""
        self._bucket, self._selections, self._offload = bucket, selections, offload
        self._device, plan = bucket.group.device, bucket.plan
        self.columns = ColumnMap([each.strip(True) for each in selections], len(whole[0]))
        length, empty_host = self.columns.length, get_accelerator().empty_host
        # Only what is copied at every step is pinned.
        is_pinned, param = bucket.store.declared[MASTER].is_pinned, bucket.store.declared[PARAM]
        master = empty_host(length, plan.master_dtype)
        moments = empty_host(2 * length, plan.master_dtype, offload and is_pinned)
        moments = moments.view(2, length)
        for packed, flat in zip((master, *moments), whole, strict=True):
            gather(packed, flat, self.columns)
        self.master = self._upload(master)
        self.moments = moments if offload else self._upload(moments)
        self._host_weights: torch.Tensor | None = None  # On their way from or to offload_param's.
        if param.tier is Tier.HOST:
            self._host_weights = empty_host(length, plan.dtype, param.is_pinned)
        self._moments_saved: Event | None = None
        self._weights_saved: Event | None = None

    def step(self, settings: Sequence[AdamSettings], multiplier: float) -> None:
        """Take an Adam step on the used parameters. `settings` has each optimizer group's."""
        stepping = [
            (selection, span)
            for selection, span in zip(self._selections, self.columns.spans, strict=True)
            if selection.fragment.is_used and selection.has_selected
        ]
        for selection, _ in stepping:
            selection.device_step += 1
        if not stepping or not self.columns.length:
            return
        gradient, weights = self._gather(self._bucket.store[GRAD]), self._fetch_weights()
        if weights.dtype == self.master.dtype:
            self.master = weights
        moments = self._fetch_moments()
        by_group: dict[int, list[AdamSegment]] = {}
        for selection, span in stepping:
            weight = None if weights is self.master else weights[span]
            tensors = (self.master[span], gradient[span], moments[0, span], moments[1, span])
            by_group.setdefault(selection.fragment.info.group_index or 0, []).append(
                AdamSegment(*tensors, weight, selection.device_step)
            )
        for index, segments in by_group.items():
            ops_for(self._device).adam(segments, settings[index], multiplier)
        if self._offload:
            self._moments_saved = host_copies().to_host(self.moments, moments)
        self._write_weights(weights)

    def finish_step(self) -> None:
        """Complete the write to weights that are kept on the host."""
        if self._weights_saved is not None and self._host_weights is not None:
            self._weights_saved.synchronize()
            self._weights_saved = None
            scatter(self._host_weights, self._bucket.store.shard(PARAM), self.columns)

    def unpack_into(self, whole: Sequence[torch.Tensor]) -> None:
        """Write the master and both moments back to their places on the host."""
        master = _download(self.master)  # Downloads run in order, so the moments' is done too.
        moments = self.moments if self._offload else _download(self.moments)
        for packed, flat in zip((master, *moments), whole, strict=True):
            scatter(packed, flat, self.columns)

    def _fetch_weights(self) -> torch.Tensor:
        """The weights as they are now, since the script may have edited them."""
        if self._host_weights is None:
            return self._gather(self._bucket.store.shard(PARAM))
        gather(self._host_weights, self._bucket.store.shard(PARAM), self.columns)
        return self._upload(self._host_weights)

    def _write_weights(self, weights: torch.Tensor) -> None:
        if self._host_weights is None:
            scatter(weights, self._bucket.store.shard(PARAM), self.columns)
        else:
            self._weights_saved = host_copies().to_host(self._host_weights, weights)

    def _fetch_moments(self) -> torch.Tensor:
        if not self._offload:
            return self.moments
        if self._moments_saved is not None:
            self._moments_saved.wait()
        return self._upload(self.moments)

    def _gather(self, flat: torch.Tensor) -> torch.Tensor:
        packed = flat.new_empty(self.columns.length)
        gather(packed, flat, self.columns)
        return packed

    def _upload(self, source: torch.Tensor) -> torch.Tensor:
        target = torch.empty_like(source, device=self._device)
        host_copies().to_device(target, source).wait()
        return target


def _download(source: torch.Tensor) -> torch.Tensor:
    target = torch.empty_like(source, device="cpu")
    host_copies().to_host(target, source).synchronize()
    return target
