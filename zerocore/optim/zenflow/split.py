"""One bucket's state under ZenFlow.

Note [Two forms]
----------------
While training, the state is *packed*: each side has its own elements end to end, so that the Adam
op and the transfers run on plain ranges. For a checkpoint or a getter it is made *whole*:
all of it on the host, in the bucket's order, where a fragment is a slice. Changing form
only moves elements, so it never changes a number.
"""

from functools import cached_property
from typing import NamedTuple

import torch

from zerocore.op_builder import AdamSegment
from zerocore.op_builder.columns import ColumnMap
from zerocore.optim.zenflow.buffers import HostBuffers
from zerocore.optim.zenflow.device_side import DeviceSide
from zerocore.optim.zenflow.host_side import HostSide, adopt_edits
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.transfers import gathered, scatter
from zerocore.optim.zenflow.window import Window
from zerocore.optim.zenflow.worker import Worker
from zerocore.zero.bucket import Bucket
from zerocore.zero.optimizer import PENDING_MASTER, WINDOW_SUM, FragmentState
from zerocore.zero.params import Fragment
from zerocore.zero.store import Tier


class Sides(NamedTuple):
    """A bucket's state in its packed form."""

    device: DeviceSide
    host: HostSide


class Split:
    """Holds the state in either form, and changes it as needed; see Note [Two forms]."""

    def __init__(self, bucket: Bucket, worker: Worker, offload: bool) -> None:
        self.bucket = bucket
        self.selections = [Selection.of(fragment, {}) for fragment in bucket.fragments]
        self.sides: Sides | None = None  # None while the state is whole.
        self._worker, self._offload = worker, offload
        self._has_result = False  # While the state is whole.
        self._edit_count = bucket.edits.total()

    @cached_property
    def buffers(self) -> HostBuffers:
        """Allocated on first use, so that a rebuild frees the old ones as it fills these."""
        return HostBuffers(self.bucket.store)

    def take_note_of_edits(self) -> bool:
        """Whether an edit of the weights has been counted since the last call."""
        before, self._edit_count = self._edit_count, self.bucket.edits.total()
        return before != self._edit_count

    def pack(self) -> Sides:
        """The packed form."""
        if self.sides is None:
            bucket, selections, buffers = self.bucket, self.selections, self.buffers
            self.sides = Sides(
                DeviceSide(bucket, selections, buffers.adam_state, self._offload),
                HostSide(bucket, selections, buffers, self._worker, self._has_result),
            )
        return self.sides

    def make_whole(self) -> None:
        """Wait for the worker, and bring everything to the host."""
        if self.sides is None:
            return
        (device, host), self.sides = self.sides, None
        host.wait_for_worker()
        host.wait_for_result()
        host.unpack(device)
        self._has_result = host.has_result

    def snapshot(self, fragment: Fragment) -> FragmentState:
        """Live views of the fragment's state."""
        self.make_whole()
        buffers, here, selection = self.buffers, fragment.in_shard, self.selections[fragment.index]
        assert fragment.weight is not None
        adopt_edits(fragment.weight.cpu(), fragment.master, buffers.result[here])
        wanted = {
            "exp_avg": selection.has_moments,
            "exp_avg_sq": selection.has_moments,
            WINDOW_SUM: selection.in_window,
            PENDING_MASTER: self._has_result,
        }
        elements = {key: buffer[here] for key, buffer in self._named().items() if wanted[key]}
        return FragmentState(fragment.master, elements, selection.saved())

    def restore(self, fragment: Fragment, state: FragmentState) -> None:
        """Take over a snapshot, or plain Adam's. Without overlap a pending result lands at once."""
        self.make_whole()
        fragment.master.copy_(state.master)
        elements = {PENDING_MASTER: fragment.master, **state.elements}
        for key, buffer in self._named().items():
            buffer[fragment.in_shard] = elements.get(key, 0)
        assert fragment.weight is not None
        fragment.weight.copy_(fragment.master)
        self.selections[fragment.index] = selection = Selection.of(fragment, state.shared)
        selection.in_window &= WINDOW_SUM in state.elements
        if PENDING_MASTER in state.elements and self.buffers.takes_turns:
            self._has_result = True

    def preview(self, fragment: Fragment, window: Window) -> torch.Tensor:
        """Two rows: the unselected elements' master now and after a flush, with zeros between them.

        It changes nothing and leaves the device alone, so that the responder may call it.
        """
        buffers, selection, sides = self.buffers, self.selections[fragment.index], self.sides
        columns = ColumnMap([selection.strip(False)._replace(offset=0)], fragment.numel)
        rows = buffers.master.new_zeros(2, fragment.numel)
        if not columns.length:
            return rows
        if sides is not None:
            sides.host.wait_for_worker()

        def copy_of(buffer: torch.Tensor) -> torch.Tensor:
            if sides is not None:
                return buffer[sides.host.columns.spans[fragment.index]].clone()
            return gathered(buffer[fragment.in_shard], columns)

        has_result = self._has_result if sides is None else sides.host.has_result
        result = copy_of(buffers.result if has_result else buffers.master)
        if selection.in_window:
            total, first, second = map(copy_of, (buffers.window_sum, *buffers.adam_state[1:]))
            step = window.step_for(selection)
            step.take([AdamSegment(result, total, first, second, None, step.host_step)])
        scatter(copy_of(buffers.master), rows[0], columns)
        scatter(result, rows[1], columns)
        return rows

    def discard_pending_of(self, fragment: Fragment) -> None:
        """Forget one parameter's part of the open window and of the result."""
        self.make_whole()
        buffers, here = self.buffers, fragment.in_shard
        buffers.result[here] = buffers.master[here]
        self.selections[fragment.index].in_window = False

    def discard_pending(self) -> None:
        """Forget the open window and the result that has not landed."""
        self.make_whole()
        self._has_result = False
        self.buffers.result.copy_(self.buffers.master)
        for selection in self.selections:
            selection.open_window()

    def selected_tensors(self) -> list[tuple[Tier, torch.Tensor]]:
        """The selected elements' state, which is not in the store."""
        if self.sides is None:
            return []
        device, tier = self.sides.device, Tier.HOST if self._offload else Tier.DEVICE
        return [(Tier.DEVICE, device.master), (tier, device.moments)]

    def _named(self) -> dict[str, torch.Tensor]:
        buffers = self.buffers
        return {
            "exp_avg": buffers.exp_avg,
            "exp_avg_sq": buffers.exp_avg_sq,
            WINDOW_SUM: buffers.window_sum,
            PENDING_MASTER: buffers.result,
        }
