"""The `.grad` of an engine's trained parameters: the window's average, without the loss scale.

Between backward and step the script gets a plain tensor where this rank has all of the gradient, as
at stage 0, and a stand-in elsewhere. Nothing is made or sent until it looks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from zerocore.comm.world import name_ranks
from zerocore.errors import RankMismatchError, UsageError
from zerocore.torch_internals import get_grad
from zerocore.zero.adoption import current_value
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket
from zerocore.zero.grads.attribute import claim
from zerocore.zero.grads.pending import PendingEdits, checksum, find_disagreement
from zerocore.zero.grads.questions import CALL, Questions
from zerocore.zero.grads.stand_in import Gradient, ShardedGradient
from zerocore.zero.params import Fragment

if TYPE_CHECKING:
    from zerocore.zero.grads.reducer import Reducer


@dataclass
class _Loan:
    """A plain tensor that the script has, with what it was like when last compared."""

    tensor: torch.Tensor
    stamp: tuple[int, int] | None
    checksum: torch.Tensor  # No version shows an edit through `.data`, or a collective's.


class VisibleGradients:
    """Shows the gradients, and takes the script's edits; see Note [Pending edits]."""

    def __init__(self, reducer: "Reducer") -> None:
        self.is_open = False  # From backward until `step`.
        self.drops = 0  # How often the script has dropped gradients since the last backward.
        self.questions = Questions(reducer)
        self._reducer, self._order = reducer, reducer.order
        self._fragments: dict[int, Fragment] = {}
        self._stand_ins: dict[Fragment, ShardedGradient] = {}
        self._loans: dict[Fragment, _Loan] = {}
        self._assigned: dict[Fragment, torch.Tensor] = {}  # This rank's own, where there was none.
        self._on_tensors: list[nn.Parameter] = []  # See `open`.
        self._dropped: set[Fragment] = set()
        self._drops_all = False
        self._tensor_fragments: list[Fragment] = []  # Of those that are not nn.Parameters.
        self._sees_own = False  # Whether the peers had gone on when this rank looked.
        self._task = f"gradient edits {self._order.next_serial()}"
        self._order.register(self._task, self._order.ranks, self._agree_and_apply)

    def attach(self, buckets: list[Bucket]) -> None:
        """Answer for these buckets' parameters from now on, and for no others."""
        self._end_all()
        self._fragments = {id(f.info.parameter): f for each in buckets for f in each.fragments}
        self._tensor_fragments = [
            f for f in self._fragments.values() if not isinstance(f.info.parameter, nn.Parameter)
        ]
        self.questions.attach(buckets)
        claim((fragment.info.parameter for fragment in self._fragments.values()), self)

    # What the script does

    def get(self, parameter: nn.Parameter) -> torch.Tensor | None:
        fragment = self._fragments[id(parameter)]
        if fragment in self._assigned:
            return self._assigned[fragment]
        if not (self.is_open or self._reducer.is_in_pass) or fragment in self._dropped:
            return get_grad(parameter)
        self.complete()
        if fragment in self._loans:
            return self._loans[fragment].tensor
        is_part = fragment.bucket.state_group.size > 1 or fragment.info.split is not None
        if is_part and not self._sees_own:
            return self._stand_in(fragment) if fragment.is_used else None
        if (tensor := self._whole_on_this_rank(fragment)) is not None:
            self._loans[fragment] = _Loan(tensor, _stamp(tensor), checksum(tensor))
            backward_pass.before_next.add(self)
        return tensor

    def set(self, parameter: nn.Parameter, value: torch.Tensor | None) -> None:
        fragment = self._fragments[id(parameter)]
        if value is None:
            self._drop(fragment, all_of_it=self.is_open or self._reducer.is_in_pass)
            return
        if not isinstance(value, torch.Tensor) or value.shape != fragment.info.shape:
            found = f"shape {list(value.shape)}" if torch.is_tensor(value) else type(value).__name__
            raise UsageError(
                f"The gradient of {fragment.info.name} must be None or a tensor of shape "
                f"{list(fragment.info.shape)}, but got {found}."
            )
        if (current := self.get(parameter)) is value:  # As after `*=`.
            return
        backward_pass.before_next.add(self)
        if current is None or fragment in self._assigned:
            self._assigned[fragment] = value
        elif fragment in self._loans:
            self._loans[fragment].tensor, self._loans[fragment].stamp = _plain(value), None
        else:
            self.edit(fragment, "copy_", torch.Tensor.copy_, [value])
            self._end(fragment)

    def zero_grad(self, parameter: nn.Parameter) -> None:
        if self._reducer.may_zero_grad():
            self._drop(self._fragments[id(parameter)], all_of_it=self._reducer.has_gradients())

    def edit(
        self, fragment: Fragment, name: str, function: Callable[..., object], operands: list[Any]
    ) -> None:
        """List an in-place edit to the reduced gradient."""
        with torch.no_grad():
            self._edits_of(fragment).add(fragment, name, function, list(map(_plain, operands)))
        if fragment in self._stand_ins:
            self._stand_ins[fragment].gradient.version += 1
        self._reducer.order.note_written()
        backward_pass.before_next.add(self)

    def drop_all(self) -> None:
        """The script's `zero_grad`. What has left this rank is dropped once the peers agree."""
        self._end_all()
        if (private := (self._order.rank,)) in self.questions.edits:  # No peer reads these.
            self.questions.edits[private] = PendingEdits()
        self.drops += 1
        self._drops_all, self.is_open = self._reducer.has_sent, False
        backward_pass.before_next.add(self)

    # What the engine does

    def open(self) -> None:
        """A backward has ended. A trained tensor that is no nn.Parameter gets its `.grad` now."""
        self.is_open = True
        for fragment in () if self._reducer.is_unreduced else self._tensor_fragments:
            if (shown := self.get(tensor := fragment.info.parameter)) is not None:
                tensor.grad_dtype = None  # type: ignore[attr-defined]
                tensor.grad = shown
                self._on_tensors.append(tensor)
                backward_pass.before_next.add(self)

    def close(self) -> None:
        """The micro-batch has ended."""
        self._take_from_tensors()
        self.is_open = False

    def complete(self) -> None:
        """Have the shards hold all gradients so far, unless the peers have gone on."""
        if self._reducer.is_in_pass:
            self._reducer.end_failed_pass()
        if self._reducer.is_unreduced and not self._sees_own:
            self.apply_edits(keep_assigned=True)
            self._sees_own = not self.questions.reduce("reduce")

    def apply_edits(self, keep_assigned: bool = False) -> None:
        """Put what the script did into the shards. If it did anything, the peers take part."""
        self._take_from_tensors()
        self._list_edits_to_loans()
        if self._drops_all or any(each.edits for each in self.questions.edits.values()):
            if self._drops_all or any(len(ranks) > 1 for ranks in self._edited()):
                self._order.request_last(self._task, CALL)
            else:
                self._apply()
        while self._assigned and not keep_assigned:
            fragment, value = self._assigned.popitem()
            self._reducer.add_own(fragment, _plain(value))

    def shards_change(self) -> None:
        """Something other than the script's edits is about to write to the shards."""
        self._loans, self._dropped, self._sees_own = {}, set(), False
        self.questions.forget_answers()
        for stand_in in self._stand_ins.values():
            stand_in.gradient.version += 1

    def clear(self) -> None:
        """The gradients are gone."""
        self._end_all()
        self.questions.forget_edits()
        self._drops_all = self.is_open = False

    def _take_from_tensors(self) -> None:
        while self._on_tensors:
            tensor = self._on_tensors.pop()
            value, tensor.grad = tensor.grad, None
            self.set(tensor, value)

    def _drop(self, fragment: Fragment, all_of_it: bool) -> None:
        self._assigned.pop(fragment, None)
        if not all_of_it or fragment in self._dropped:
            return
        with self._order.lock:
            self.drops += 1
            self._reducer.discard_own(fragment)
            self._end(fragment)
            self._dropped.add(fragment)
            if len(self._dropped) == len(self._fragments):
                assigned = self._assigned
                self._reducer.drop_all()
                self._assigned = assigned
            elif self._reducer.has_sent if fragment.bucket.group.size > 1 else fragment.is_used:
                self._edits_of(fragment).add(fragment, "None")
                backward_pass.before_next.add(self)

    def _agree_and_apply(self, *_: bool | Mapping[int, Any]) -> None:
        reducer, channel = self._reducer, self._order.channel
        reducer.complete_shards()
        self._list_edits_to_loans()
        ranks_with = {
            state: ranks
            for ranks, state in channel.exchange(CALL, (self._drops_all, reducer.has_sent)).values
        }
        droppers, keepers = ranks_with.get((True, True)), ranks_with.get((False, True))
        if droppers and keepers:
            name = next((each.info.name for each in reducer.used_fragments()), "a parameter")
            fault: str | None = (
                f"zero_grad() was called on {name_ranks(droppers)} but not on "
                f"{name_ranks(keepers)}, when the gradient of {name} had "
                "already been added across ranks"
            )
        else:
            fault = None if droppers else find_disagreement(channel, CALL, self.questions.edits)
            if fault and any(channel.all_gather_number(CALL, self._has_overflowed())):
                self.questions.forget_edits()  # The step will be skipped, whatever they were.
                return
        if droppers:
            reducer.clear_shards()
            self.questions.forget_edits()
            self._drops_all = False
        if fault:
            reducer.clear()
            raise RankMismatchError(
                f"{fault}. The window's gradients are dropped. Treat gradients alike on all ranks. "
                "To leave out one rank's batch, skip its backward; to give it a gradient of its "
                "own, set `.grad` to None on all ranks first; to clip, set gradient_clipping."
            )
        self._apply()

    def _has_overflowed(self) -> bool:
        self._reducer.drain()
        return not all(each.grad.isfinite().all() for each in self._reducer.used_fragments())

    def _apply(self) -> None:
        self._reducer.drain()
        with torch.no_grad(), torch.inference_mode(False):
            for edits in self.questions.edits.values():
                edits.apply(self._reducer.scale)
        self.questions.forget_edits()

    @torch.inference_mode(False)
    def _whole_on_this_rank(self, fragment: Fragment) -> torch.Tensor | None:
        """A view of the shard where that will do, and otherwise a copy."""
        info, scale = fragment.info, self._reducer.scale
        if self._sees_own:
            if (own := fragment.bucket.local_grads.summed_part(fragment.index)) is None:
                return None
            flat = own.to(fragment.bucket.plan.master_dtype) * (
                fragment.bucket.plan.divisor / scale
            )
        elif fragment.is_used:
            self._reducer.drain()
            edits = self._edits_of(fragment)
            flat = info.flatten(edits.value(fragment, len(edits.edits), scale))
        else:
            return None
        return info.unflatten(flat.to(fragment.bucket.group.device)).data

    def _list_edits_to_loans(self) -> None:
        if not (loans := {f: self._loans[f] for f in self._fragments.values() if f in self._loans}):
            return
        now = [checksum(loan.tensor) for loan in loans.values()]
        before = torch.stack([loan.checksum for loan in loans.values()]).view(torch.int64)
        differs = (torch.stack(now).view(torch.int64) != before).any(1).tolist()
        for (fragment, loan), current, is_changed in zip(loans.items(), now, differs, strict=True):
            tensor = loan.tensor
            if fragment.is_used and tensor.data_ptr() == fragment.grad.data_ptr():
                if is_changed:
                    self._edits_of(fragment).add_made(fragment, current)
            elif is_changed or (loan.stamp != _stamp(tensor) and self._differs(fragment, tensor)):
                self.edit(fragment, "in place", torch.Tensor.copy_, [tensor])
            loan.stamp, loan.checksum = _stamp(tensor), current

    def _differs(self, fragment: Fragment, tensor: torch.Tensor) -> bool:
        unedited = self._whole_on_this_rank(fragment)
        return unedited is None or not torch.equal(unedited, tensor)

    @torch.inference_mode(False)
    def _stand_in(self, fragment: Fragment) -> ShardedGradient:
        if fragment not in self._stand_ins:
            info, dtype = fragment.info, fragment.bucket.plan.master_dtype
            like = info.unflatten(torch.empty(info.numel, dtype=dtype, device="meta"))
            gradient = Gradient(info, _FragmentSource(self, fragment))
            self._stand_ins[fragment] = ShardedGradient.of(gradient, like)
        return self._stand_ins[fragment]

    def _edits_of(self, fragment: Fragment) -> PendingEdits:
        return self.questions.edits[fragment.bucket.group.ranks]

    def _edited(self) -> list[tuple[int, ...]]:
        return [ranks for ranks, each in self.questions.edits.items() if each.edits]

    def _end(self, fragment: Fragment) -> None:
        self._loans.pop(fragment, None)
        if (stand_in := self._stand_ins.pop(fragment, None)) is not None:
            stand_in.gradient.source = None

    def _end_all(self) -> None:
        for fragment in list(self._stand_ins):
            self._end(fragment)
        while self._on_tensors:
            self._on_tensors.pop().grad = None
        self._assigned = {}
        self.shards_change()


@dataclass
class _FragmentSource:
    visible: VisibleGradients
    fragment: Fragment

    def gather(self) -> torch.Tensor:
        self.visible.complete()
        return self.visible.questions.gather(self.fragment)

    def norm(self, order: float) -> torch.Tensor:
        self.visible.complete()
        return self.visible.questions.norm(self.fragment, order)

    def edit(self, name: str, function: Callable[..., object], operands: list[Any]) -> None:
        self.visible.complete()
        if not _is_times_one(name, operands):
            self.visible.edit(self.fragment, name, function, operands)


def _is_times_one(name: str, operands: list[Any]) -> bool:
    """As when one rank calls `clip_grad_norm_` with a high limit, only to log the norm."""
    if name.removeprefix("_foreach_") != "mul_":
        return False
    factor = operands[-1]
    return not (torch.is_tensor(factor) and factor.ndim) and bool(factor == 1)


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor._version, tensor.data_ptr()


def _plain(operand: Any) -> Any:
    """An operand's elements, if it is another gradient or a sharded parameter."""
    if isinstance(operand, ShardedGradient):
        return operand.clone()
    if isinstance(operand, nn.Parameter):
        return current_value(operand)
    return operand.detach().to_dense() if isinstance(operand, torch.Tensor) else operand
