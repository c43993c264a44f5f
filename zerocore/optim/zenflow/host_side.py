"""The unselected elements of one bucket, which the host updates once per window."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from zerocore.accelerator.interface import Event
from zerocore.op_builder import AdamSegment, ops_for
from zerocore.op_builder.columns import ColumnMap
from zerocore.optim.zenflow.arrivals import Addend, Arrivals
from zerocore.optim.zenflow.buffers import HostBuffers
from zerocore.optim.zenflow.device_side import DeviceSide
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.transfers import gathered, on_host, scatter, upload
from zerocore.optim.zenflow.window import Window, WindowStep
from zerocore.optim.zenflow.worker import Job, Worker
from zerocore.zero.bucket import Bucket
from zerocore.zero.edits import checksum
from zerocore.zero.store import GRAD, PARAM


class Addition(NamedTuple):
    """One bucket's part in a step's job. All buckets fetch before any adds."""

    fetch: Callable[[], None]
    add: Callable[[], None]


class HostSide:
    """Works on the front of each of the buffers, where the unselected elements lie packed."""

    def __init__(
        self,
        bucket: Bucket,
        selections: Sequence[Selection],
        buffers: HostBuffers,
        worker: Worker,
        has_result: bool,
    ) -> None:
        """Packs `buffers`, which must be in the bucket's order."""
        self._bucket, self._selections, self._buffers = bucket, selections, buffers
        self._worker = worker
        self.columns = ColumnMap([each.strip(False) for each in selections], len(buffers.master))
        for buffer in {*buffers.adam_state, buffers.result, buffers.window_sum}:
            buffer[self._packed] = gathered(buffer, self.columns)
        self.has_result = has_result
        self._arrivals = Arrivals(buffers.arrivals)
        self._updating: Job | None = None
        self._uploaded: Event | None = None
        # Of the weights as the master would make them, and as the result would.
        self._checksum = self._seal(buffers.master)
        self._result_checksum = self._seal(buffers.result) if has_result else self._checksum

    def follow_selection(self, columns: ColumnMap) -> None:
        """The state has been packed anew, with nothing pending."""
        self.columns = columns
        self._checksum = self._seal(self._buffers.master)

    def take_gradient(self, multiplier: float, ready: Event, at_once: bool) -> Addition:
        """Count the step's gradient into the window. The worker is to run what this returns."""
        addend = Addend(multiplier, [], [])
        for selection, span in zip(self._selections, self.columns.spans, strict=True):
            if selection.fragment.is_used and selection.has_rest:
                is_first, selection.in_window = not selection.in_window, True
                last = addend.spans and (addend.spans[-1].stop, addend.are_first[-1])
                if last == (span.start, is_first):
                    addend.spans[-1] = slice(addend.spans[-1].start, span.stop)
                else:
                    addend.spans.append(span)
                    addend.are_first.append(is_first)
        arrivals, columns, total = self._arrivals, self.columns, self._buffers.window_sum
        # In a list, so that the memory is let go as soon as its download has been queued.
        gradients = [self._bucket.store[GRAD]] if addend.spans and columns.length else []

        def fetch() -> None:
            while gradients:
                arrivals.fetch(addend, gradients.pop(), columns, ready)

        def add() -> None:
            if at_once or arrivals.is_full:
                arrivals.add_to(total)

        return Addition(fetch, add)

    def start_update(self, window: Window) -> None:
        """Close the window. The last result must have been installed."""
        if not any(selection.in_window for selection in self._selections):
            for selection in self._selections:
                selection.open_window()
            return
        buffers, packed, uploaded = self._buffers, self._packed, self._uploaded
        total, master, result = buffers.close_window(), buffers.master, buffers.result
        rounded = buffers.rounded
        by_step: dict[WindowStep, list[AdamSegment]] = {}
        unused = []
        for selection, span in zip(self._selections, self.columns.spans, strict=True):
            if selection.in_window:
                step = window.step_for(selection)
                selection.host_step = step.host_step
                state = master[span], total[span], buffers.exp_avg[span], buffers.exp_avg_sq[span]
                weight = None if rounded is None else rounded[span]
                segment = AdamSegment(*state, weight, step.host_step)
                by_step.setdefault(step, []).append(segment._replace(result=result[span]))
            else:
                unused.append(span)
            selection.open_window()

        def update() -> None:
            if uploaded is not None:
                uploaded.synchronize()
            for step, segments in by_step.items():
                step.take(segments)
            for span in unused:
                result[span] = master[span]
                if rounded is not None:
                    rounded[span] = master[span]
            self._result_checksum = checksum((result if rounded is None else rounded)[packed])

        self.has_result, self._updating = True, self._worker.update(update)

    def wait_for_worker(self) -> None:
        """Block until the buffers may be read, with every gradient in the sum."""
        self._worker.wait([self._worker.last_addition, self._updating])
        self._worker.run(lambda: self._arrivals.add_to(self._buffers.window_sum))

    def wait_for_result(self) -> None:
        """Block until neither the update nor an upload uses the master and the result."""
        self._worker.wait([self._updating])
        if self._uploaded is not None:
            self._uploaded.synchronize()

    def checksum_now(self) -> torch.Tensor:
        """Start summing the unselected weights, for `adopt_edits`."""
        return checksum(gathered(self._bucket.store.shard(PARAM), self.columns))

    def adopt_edits(self, now: torch.Tensor, was_edited: bool) -> None:
        """Take over the script's edits to the weights. Without any, this costs no transfer."""
        bucket, buffers, packed = self._bucket, self._buffers, self._packed
        if not was_edited and int(now) == int(self._checksum):
            return
        current = gathered(bucket.store.shard(PARAM), self.columns)
        result = buffers.result if self.has_result else buffers.master
        weights = current if bucket.is_offloaded else on_host(current)
        adopt_edits(weights, buffers.master[packed], result[packed])
        self._checksum = now
        if self.has_result:
            self._result_checksum = self._seal(buffers.result)

    def install(self) -> None:
        """Start writing the result into the unselected weights, and nowhere else."""
        if not self.has_result:
            return
        bucket, buffers = self._bucket, self._buffers
        source = (buffers.result if buffers.rounded is None else buffers.rounded)[self._packed]
        if bucket.is_offloaded:
            scatter(source, bucket.store.shard(PARAM), self.columns)
        else:
            bucket.upload = self._uploaded = upload(source, bucket.store.shard(PARAM), self.columns)
        buffers.promote_result()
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

    @property
    def _packed(self) -> slice:
        return slice(self.columns.length)

    def _seal(self, master: torch.Tensor) -> torch.Tensor:
        """Make a master ready to be installed, and return the checksum of its weights."""
        weights = master[self._packed]
        if (rounded := self._buffers.rounded) is not None:
            ops_for(rounded.device).pack(rounded, [0], [weights], 1.0)
            weights = rounded[self._packed]
        return checksum(weights)


def adopt_edits(weights: torch.Tensor, master: torch.Tensor, result: torch.Tensor) -> None:
    """Where a weight is not its rounded master, start from it. A pending change goes on top."""
    is_edited = weights != master.to(weights.dtype)
    if is_edited.any():
        torch.where(is_edited, weights + (result - master), result, out=result)
        torch.where(is_edited, weights, master, out=master)
