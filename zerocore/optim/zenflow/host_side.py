"""The unselected elements of one bucket, which the host updates once per window."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from zerocore.accelerator.interface import Event
from zerocore.config.zero import ZenFlowConfig
from zerocore.op_builder import AdamSegment, AdamSettings, ops_for
from zerocore.op_builder.columns import ColumnMap
from zerocore.optim.zenflow.device_side import DeviceSide
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.staging import Staging, scatter
from zerocore.optim.zenflow.worker import Job, Worker
from zerocore.zero.bucket import Bucket
from zerocore.zero.edits import checksum
from zerocore.zero.plan import BucketPlan
from zerocore.zero.store import GRAD, MASTER, PARAM, PARAM_COPY, Buffer, Store, Tier, state_name

RESULT = "zenflow.result"
_SUM, _CLOSED_SUM, _ROUNDED = "zenflow.sum", "zenflow.closed_sum", "zenflow.rounded"


def declare_buffers(
    plan: BucketPlan, offloaded: dict[str, Buffer], config: ZenFlowConfig
) -> dict[str, Buffer]:
    """ZenFlow's buffers, from those of plain offload.

    The gradient stays on the device and there is no copy of the weights, since ZenFlow moves only
    the parts of both that it needs.
    """
    buffers = {name: buffer for name, buffer in offloaded.items() if name != PARAM_COPY}
    wide, is_pinned = buffers[state_name("exp_avg")], buffers[GRAD].is_pinned
    buffers[GRAD] = buffers[GRAD]._replace(tier=Tier.DEVICE)
    buffers[MASTER] = wide._replace(is_pinned=is_pinned)
    buffers[_SUM] = wide._replace(category="gradients")
    if config.overlap_step:
        buffers[RESULT] = buffers[MASTER]._replace(category="buffers")
        buffers[_CLOSED_SUM] = buffers[_SUM]
    if plan.dtype != plan.master_dtype:
        buffers[_ROUNDED] = buffers[MASTER]._replace(dtype=plan.dtype, category="buffers")
    # For the planner. DeviceSide allocates these itself, to fit each selection.
    selected = wide._replace(numel=int(wide.numel * config.topk_ratio), tier=Tier.DEVICE)
    tier = Tier.HOST if config.offload else Tier.DEVICE
    buffers["zenflow.selected_master"] = selected
    buffers["zenflow.selected_moments"] = selected._replace(numel=2 * selected.numel, tier=tier)
    return buffers


@dataclass
class HostBuffers:
    """Each is as long as the optimizer shard. Without overlap some are the same tensor."""

    master: torch.Tensor  # What the weights were last made from.
    result: torch.Tensor  # What the update writes: the master to come.
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    window_sum: torch.Tensor
    closed_sum: torch.Tensor  # What the update reads. It leaves zeros.
    rounded: torch.Tensor | None  # `result` in 16 bits, if the weights are.

    @classmethod
    def of(cls, store: Store) -> "HostBuffers":
        """The store's buffers, with zeros for the moments and sums."""
        zeroed = (state_name("exp_avg"), state_name("exp_avg_sq"), _SUM)
        exp_avg, exp_avg_sq, window_sum = (store[name].zero_() for name in zeroed)
        master = result = store[MASTER]
        closed_sum = window_sum
        if RESULT in store.declared:
            result, closed_sum = store[RESULT].copy_(master), store[_CLOSED_SUM].zero_()
        rounded = store[_ROUNDED] if _ROUNDED in store.declared else None
        return cls(master, result, exp_avg, exp_avg_sq, window_sum, closed_sum, rounded)

    @property
    def adam_state(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """What goes along with an element that changes sides."""
        return self.master, self.exp_avg, self.exp_avg_sq


class HostSide:
    """Works on the front of each of the buffers, where the unselected elements lie packed."""

    def __init__(
        self,
        bucket: Bucket,
        selections: Sequence[Selection],
        buffers: HostBuffers,
        worker: Worker,
        staging: Staging,
        has_result: bool,
    ) -> None:
        """Packs `buffers`, which must be in the bucket's order."""
        self._bucket, self._selections, self._buffers = bucket, selections, buffers
        self._worker, self._staging = worker, staging
        self.columns = ColumnMap([each.strip(False) for each in selections], len(buffers.master))
        self._packed = slice(self.columns.length)
        for buffer in {*buffers.adam_state, buffers.result, buffers.window_sum}:
            buffer[self._packed] = staging.pick(buffer, self.columns, on_host=True)
        buffers.window_sum[self.columns.length :] = 0
        self.has_result = has_result
        self._fetching: Job | None = None
        self._updating: Job | None = None
        self._uploaded: Event | None = None
        # Of the weights as the master would make them, and as the result would.
        self._checksum = checksum(buffers.master[self._packed].to(bucket.plan.dtype))
        self._result_checksum = self._seal() if has_result else self._checksum

    def add_gradient(self, multiplier: float) -> None:
        """Start adding the step's gradient to the window's."""
        bucket, spans = self._bucket, []
        for selection, span in zip(self._selections, self.columns.spans, strict=True):
            if selection.fragment.is_used and selection.has_rest:
                selection.in_window = True
                spans.append(span)
        if not spans or not self.columns.length:
            return
        if all(fragment.is_used for fragment in bucket.fragments):
            spans = [self._packed]
        gradient, dtype, total = (
            bucket.store[GRAD],
            bucket.grad_shard.lossless_dtype,
            self._buffers.window_sum,
        )
        ready = self._staging.prepare(self.columns.length, gradient.dtype, dtype)

        def add() -> None:
            arrival = self._staging.fetch(gradient, self.columns, dtype, ready)
            for span in spans:
                total[span].add_(arrival[span], alpha=multiplier)

        self._fetching = job = self._worker.add_up(add)
        bucket.grad_shard.lend(lambda: self._worker.wait([job]))

    def start_update(self, settings: Sequence[AdamSettings], window_length: int) -> None:
        """Close the window. The last result must have been installed."""
        buffers, packed = self._buffers, self._packed
        fetching, uploaded = self._fetching, self._uploaded
        buffers.window_sum, buffers.closed_sum = buffers.closed_sum, buffers.window_sum
        state = (buffers.result, buffers.closed_sum, buffers.exp_avg, buffers.exp_avg_sq)
        by_group: dict[int, list[AdamSegment]] = {}
        for selection, span in zip(self._selections, self.columns.spans, strict=True):
            if selection.in_window:
                selection.host_step += 1
                result, total, exp_avg, exp_avg_sq = (buffer[span] for buffer in state)
                by_group.setdefault(selection.fragment.info.group_index or 0, []).append(
                    AdamSegment(result, total, exp_avg, exp_avg_sq, None, selection.host_step)
                )
            selection.open_window()

        def update() -> None:
            if fetching is not None:
                fetching.result()
            if uploaded is not None:
                uploaded.synchronize()
            buffers.result[packed].copy_(buffers.master[packed])
            for index, segments in by_group.items():
                ops_for(buffers.result.device).adam(segments, settings[index], 1 / window_length)
            buffers.closed_sum[packed].zero_()
            self._result_checksum = self._seal()

        if by_group:
            self.has_result, self._updating = True, self._worker.update(update)

    def wait_for_worker(self) -> None:
        """Block until the buffers may be read."""
        self._worker.wait([self._fetching, self._updating])

    def wait(self) -> None:
        """Block until neither the worker nor an upload uses the buffers."""
        self.wait_for_worker()
        if self._uploaded is not None:
            self._uploaded.synchronize()

    def checksum_now(self) -> torch.Tensor:
        """Start summing the unselected weights, for `adopt_edits`."""
        weights, on_host = self._bucket.store.shard(PARAM), self._bucket.is_offloaded
        return checksum(self._staging.pick(weights, self.columns, on_host))

    def adopt_edits(self, now: torch.Tensor, was_edited: bool) -> None:
        """Take over the script's edits to the weights. Without any, this costs no transfer."""
        bucket, buffers, packed = self._bucket, self._buffers, self._packed
        if not was_edited and int(now) == int(self._checksum):
            return
        weights = bucket.store.shard(PARAM)
        if bucket.is_offloaded:
            current = self._staging.pick(weights, self.columns, on_host=True)
        else:
            ready = self._staging.prepare(self.columns.length, weights.dtype)
            current = self._staging.fetch(weights, self.columns, weights.dtype, ready)
        adopt_edits(current, buffers.master[packed], buffers.result[packed])
        self._checksum = now
        if self.has_result:
            self._result_checksum = self._seal()

    def install(self) -> None:
        """Write the result into the unselected weights, and nowhere else."""
        if not self.has_result:
            return
        buffers, weights = self._buffers, self._bucket.store.shard(PARAM)
        source = (buffers.result if buffers.rounded is None else buffers.rounded)[self._packed]
        if self._bucket.is_offloaded:
            scatter(source, weights, self.columns)
        else:
            self._uploaded = self._staging.deliver(source, weights, self.columns)
        buffers.master, buffers.result = buffers.result, buffers.master
        self.has_result, self._checksum = False, self._result_checksum

    def unpack(self, selected: DeviceSide) -> None:
        """Put the buffers back into the bucket's order, with the selected elements among them."""
        buffers, packed = self._buffers, self._packed
        result = buffers.result[packed].clone() if self.has_result else None
        for buffer in (*buffers.adam_state, buffers.window_sum):
            own = buffer[packed].clone()
            scatter(own, buffer.zero_(), self.columns)
        selected.unpack_into(buffers.adam_state)
        buffers.result.copy_(buffers.master)
        if result is not None:
            scatter(result, buffers.result, self.columns)

    def _seal(self) -> torch.Tensor:
        """Make the result ready to be installed, and return its checksum."""
        result, rounded = self._buffers.result[self._packed], self._buffers.rounded
        return checksum(result if rounded is None else rounded[self._packed].copy_(result))


def adopt_edits(weights: torch.Tensor, master: torch.Tensor, result: torch.Tensor) -> None:
    """Where a weight is not its rounded master, start from it. A pending change goes on top."""
    is_edited = weights != master.to(weights.dtype)
    if is_edited.any():
        torch.where(is_edited, weights + (result - master), result, out=result)
        torch.where(is_edited, weights, master, out=master)
