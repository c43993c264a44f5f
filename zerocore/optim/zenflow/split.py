"""One bucket's state under ZenFlow.

Note [Two forms]
----------------
While training, the state is *packed*: each side has its own elements end to end, so that the Adam
op and the transfers run on plain ranges. For a selection, a checkpoint or a getter it is made
*whole*: all of it on the host, in the bucket's order, where a fragment is a slice. Changing form
only moves elements, so it never changes a number.
"""

from functools import cached_property
from typing import NamedTuple

import torch

from zerocore.op_builder import AdamSettings
from zerocore.op_builder.columns import ColumnMap
from zerocore.optim.zenflow.device_side import DeviceSide
from zerocore.optim.zenflow.host_side import RESULT, HostBuffers, HostSide, adopt_edits
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.staging import Staging, scatter
from zerocore.optim.zenflow.worker import Worker
from zerocore.zero.bucket import Bucket
from zerocore.zero.optimizer import PENDING_MASTER, FragmentState
from zerocore.zero.params import Fragment
from zerocore.zero.store import MASTER, Tier

_WINDOW_SUM = "zenflow.window_sum"


class Sides(NamedTuple):
    """A bucket's state in its packed form."""

    device: DeviceSide
    host: HostSide


class Split:
    """Holds the state in either form, and changes it as needed; see Note [Two forms]."""

    def __init__(self, bucket: Bucket, worker: Worker, staging: Staging, offload: bool) -> None:
        self.bucket = bucket
        self.selections = [Selection.of(fragment, {}) for fragment in bucket.fragments]
        self.sides: Sides | None = None  # None while the state is whole.
        self._worker, self._staging, self._offload = worker, staging, offload
        self._has_result = False  # While the state is whole.
        self._edit_count = bucket.edits.total()

    @cached_property
    def buffers(self) -> HostBuffers:
        """Allocated on first use, so that a rebuild frees the old ones as it fills these."""
        return HostBuffers.of(self.bucket.store)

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
                HostSide(
                    bucket, selections, buffers, self._worker, self._staging, self._has_result
                ),
            )
        return self.sides

    def make_whole(self) -> None:
        """Wait for the worker, and bring everything to the host."""
        if self.sides is None:
            return
        (device, host), self.sides = self.sides, None
        host.wait()
        host.unpack(device)
        self._has_result = host.has_result
        if self.buffers.master is not self.bucket.store[MASTER]:  # They take turns.
            self.bucket.store.swap(MASTER, RESULT)

    def select(
        self, index: int, scores: torch.Tensor, ratio: float, settings: AdamSettings
    ) -> None:
        """Choose a parameter's columns anew. Those that change sides keep their true moments."""
        self.make_whole()
        selection = self.selections[index]
        was_selected = selection.mask
        selection.choose(scores, ratio)
        steps = (selection.host_step, selection.device_step)
        if settings.bias_correction:
            self._rescale(selection, selection.mask & ~was_selected, *steps, settings)
            self._rescale(selection, was_selected & ~selection.mask, *steps[::-1], settings)

    def snapshot(self, fragment: Fragment) -> FragmentState:
        """Live views of the fragment's state."""
        self.make_whole()
        buffers, here, selection = self.buffers, fragment.in_shard, self.selections[fragment.index]
        assert fragment.weight is not None
        adopt_edits(fragment.weight.cpu(), fragment.master, buffers.result[here])
        wanted = {
            "exp_avg": selection.has_moments,
            "exp_avg_sq": selection.has_moments,
            _WINDOW_SUM: selection.in_window,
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
        self.selections[fragment.index] = Selection.of(fragment, state.shared)
        if PENDING_MASTER in state.elements and self.buffers.result is not self.buffers.master:
            self._has_result = True

    def discard_pending(self) -> None:
        """Forget the open window and the result that has not landed."""
        self.make_whole()
        self._has_result = False
        self.buffers.result.copy_(self.buffers.master)
        self.buffers.window_sum.zero_()
        self.buffers.closed_sum.zero_()  # A job that failed has not.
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
            _WINDOW_SUM: buffers.window_sum,
            PENDING_MASTER: buffers.result,
        }

    def _rescale(
        self,
        selection: Selection,
        moving: torch.Tensor,
        old_step: int,
        new_step: int,
        settings: AdamSettings,
    ) -> None:
        if old_step in (0, new_step):
            return
        _, *moments = self.buffers.adam_state
        columns = ColumnMap([selection.strip(True)._replace(mask=moving)], len(moments[0]))
        for moment, beta in zip(moments, (settings.beta1, settings.beta2), strict=True):
            packed = self._staging.pick(moment, columns, on_host=True)
            packed *= (1 - beta**new_step) / (1 - beta**old_step)
            scatter(packed, moment, columns)
