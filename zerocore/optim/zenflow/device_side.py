"""The selected elements of one bucket, which the device updates at every step."""

from collections.abc import Sequence

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.op_builder import AdamSegment, AdamSettings, ops_for
from zerocore.op_builder.columns import ColumnMap
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.transfers import gather, gathered, on_device, on_host, scatter
from zerocore.zero.bucket import Bucket
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import GRAD, PARAM, Tier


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
        master = empty_host(length, plan.master_dtype)
        moments = self._empty_moments() if offload else master.new_empty(2, length)
        for packed, flat in zip((master, *moments), whole, strict=True):
            gather(packed, flat, self.columns)
        self.master = on_device(master)
        self.moments = moments if offload else on_device(moments)
        self._host_weights = self._empty_weights()  # On their way from or to offload_param's.
        self._moments_saved: Event | None = None
        self._weights_saved: Event | None = None

    def follow_selection(
        self, columns: ColumnMap, master: torch.Tensor, moments: torch.Tensor
    ) -> None:
        """Take the state of other columns, which is on the device."""
        is_resized = columns.length != self.columns.length
        self.columns, self.master = columns, master
        if is_resized:
            self._host_weights = self._empty_weights()
        if self._offload:
            self.moments = self._empty_moments() if is_resized else self.moments
            self._moments_saved = host_copies().to_host(self.moments, moments)
        else:
            self.moments = moments

    def step(self, settings: Sequence[AdamSettings], multiplier: float) -> None:
        """Take an Adam step on the used parameters. `settings` has each optimizer group's."""
        runs: list[tuple[slice, int, int]] = []  # With their group and count.
        for selection, span in zip(self._selections, self.columns.spans, strict=True):
            if selection.fragment.is_used and selection.has_selected:
                selection.device_step += 1
                alike = selection.fragment.info.group_index or 0, selection.device_step
                if runs and runs[-1][0].stop == span.start and runs[-1][1:] == alike:
                    span = slice(runs.pop()[0].start, span.stop)
                runs.append((span, *alike))
        if not runs or not self.columns.length:
            return
        gradient, weights = gathered(self._bucket.store[GRAD], self.columns), self._fetch_weights()
        if weights.dtype == self.master.dtype:
            self.master = weights
        moments = self.fetch_moments()
        by_group: dict[int, list[AdamSegment]] = {}
        for span, group, count in runs:
            weight = None if weights is self.master else weights[span]
            tensors = (self.master[span], gradient[span], moments[0, span], moments[1, span])
            by_group.setdefault(group, []).append(AdamSegment(*tensors, weight, count))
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
        master = on_host(self.master)  # Downloads run in order, so the moments' is done too.
        moments = self.moments if self._offload else on_host(self.moments)
        for packed, flat in zip((master, *moments), whole, strict=True):
            scatter(packed, flat, self.columns)

    def _fetch_weights(self) -> torch.Tensor:
        """The weights as they are now, since the script may have edited them."""
        if self._host_weights is None:
            return gathered(self._bucket.store.shard(PARAM), self.columns)
        gather(self._host_weights, self._bucket.store.shard(PARAM), self.columns)
        return on_device(self._host_weights)

    def _write_weights(self, weights: torch.Tensor) -> None:
        if self._host_weights is None:
            scatter(weights, self._bucket.store.shard(PARAM), self.columns)
        else:
            self._weights_saved = host_copies().to_host(self._host_weights, weights)

    def fetch_moments(self) -> torch.Tensor:
        """Both, on the device."""
        if not self._offload:
            return self.moments
        if self._moments_saved is not None:
            self._moments_saved.wait()
        return on_device(self.moments)

    def _empty_moments(self) -> torch.Tensor:
        bucket, length = self._bucket, self.columns.length
        is_pinned = bucket.store.declared[GRAD].is_pinned
        flat = get_accelerator().empty_host(2 * length, bucket.plan.master_dtype, is_pinned)
        return flat.view(2, length)

    def _empty_weights(self) -> torch.Tensor | None:
        param = self._bucket.store.declared[PARAM]
        if param.tier is not Tier.HOST:
            return None
        return get_accelerator().empty_host(self.columns.length, param.dtype, param.is_pinned)
