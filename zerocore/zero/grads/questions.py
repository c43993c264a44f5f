"""Reading gradients that lie on other ranks, whether all ranks ask or only one."""

import time
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from zerocore.comm.communicators import get_communicators
from zerocore.comm.world import Ranks, get_timeout
from zerocore.errors import RankLostError
from zerocore.zero.bucket import Bucket
from zerocore.zero.grads.pending import PendingEdits
from zerocore.zero.params import Fragment

if TYPE_CHECKING:
    from zerocore.zero.grads.reducer import Reducer

CALL = "parameter.grad"
_RETRY_SECONDS = 0.01


class _Standing(IntEnum):
    """Where a rank's script is, compared with the one that asks."""

    LEVEL = 0
    AHEAD = 1  # Its own gradients have changed since.
    BEHIND = 2


class _Question(NamedTuple):
    """Of several, the least is answered first, so that ranks which lag catch up."""

    progress: int  # How many edits the asker has made; for a reduction, how many backward passes.
    kind: Literal["gather", "norms", "shards", "reduce", "average"]
    group: int = 0  # The hash of the ranks that share the parameters.
    argument: float = 0  # A bucket's number among theirs, a norm's order, or the asker's drops.


class Questions:
    """One rank's end of the questions about an engine's gradients."""

    def __init__(self, reducer: "Reducer") -> None:
        self.edits: dict[Ranks, PendingEdits] = {}
        self._reducer, self._order = reducer, reducer.order
        self._task = f"question {self._order.next_serial()}"
        self._groups: dict[int, list[Bucket]] = {}
        self._asked: _Question | None = None
        self._answers: list[Any] = []
        # Each with the number of edits that it has seen. Only the last bucket's elements are kept.
        self._norms: dict[tuple[Ranks, float], tuple[int, dict[Fragment, torch.Tensor]]] = {}
        self._gathered: tuple[int, Bucket, torch.Tensor] | None = None
        self._order.register_question(self._task, self._answer)

    def attach(self, buckets: list[Bucket]) -> None:
        """Answer for these buckets from now on."""
        self._groups = {}
        for bucket in buckets:
            self._groups.setdefault(hash(bucket.group.ranks), []).append(bucket)
        self.forget_edits()

    def forget_edits(self) -> None:
        """They are in the shards now, or are not wanted."""
        self.edits = {first.group.ranks: PendingEdits() for first, *_ in self._groups.values()}
        self.forget_answers()

    def forget_answers(self) -> None:
        """The shards have changed."""
        self._norms, self._gathered = {}, None

    def gather(self, fragment: Fragment) -> torch.Tensor:
        """A copy of the whole gradient of the fragment's parameter."""
        bucket, edits = fragment.bucket, self.edits[fragment.bucket.group.ranks]
        count, held, _ = self._gathered or (0, None, None)
        if held is not bucket or edits.is_edited_since(fragment, count):
            count, group, self._gathered = len(edits.edits), hash(bucket.group.ranks), None
            question = _Question(count, "gather", group, self._groups[group].index(bucket))
            self._gathered = count, bucket, self._ask(question)
        assert self._gathered is not None
        return bucket.plan.view(self._gathered[2], fragment.index).clone()

    def norm(self, fragment: Fragment, order: float) -> torch.Tensor:
        """The same gradient's norm. One question brings those of all parameters."""
        ranks = fragment.bucket.group.ranks
        count, norms = self._norms.get((ranks, order), (0, {}))
        if not norms or self.edits[ranks].is_edited_since(fragment, count):
            count = len(self.edits[ranks].edits)
            norms = _with_other_parts(
                self._ask(_Question(count, "norms", hash(ranks), order)), order
            )
            self._norms[ranks, order] = count, norms
        return norms[fragment]

    def complete_shards(self) -> None:
        """Have all ranks call the reducer's method of that name."""
        self._ask(_Question(0, "shards"))

    def reduce(self, kind: Literal["reduce", "average"]) -> bool:
        """Have all ranks reduce their local sums, or average their ungrouped gradients.

        Returns False, with nothing done, if some rank has gone on without looking.
        """
        return self._ask(_Question(self._reducer.passes, kind, 0, self._drops(kind)))

    def _ask(self, question: _Question) -> Any:
        deadline = time.monotonic() + get_timeout().total_seconds()
        self._asked, self._answers = question, []
        try:
            while not self._answers:
                self._order.ask(self._task, CALL, tuple(question))
                if time.monotonic() > deadline:
                    raise RankLostError(
                        f"Rank {self._order.rank} reads a gradient after a backward or an edit "
                        "that another rank has not made. Edit gradients alike on all ranks."
                    )
            return self._answers.pop()
        finally:
            self._asked = None

    def _answer(self, _: bool, questions: Mapping[int, Any]) -> None:
        question = _Question(*min(questions.values()))
        is_asked = question == self._asked and not self._order.is_away
        standing = _Standing.LEVEL if is_asked else self._standing(question)
        worst = max(self._order.channel.all_gather_number(CALL, standing))
        if worst == _Standing.BEHIND:
            time.sleep(_RETRY_SECONDS)
            return
        if self._order.is_away:  # Or the script's stream could reuse their memory.
            self._order.keep_until_next_round(list(self._reducer.tensors()))
        with torch.no_grad():
            answer = self._work_out(question, is_level=worst == _Standing.LEVEL)
        if question.kind == "reduce" and worst == _Standing.AHEAD:
            self._reducer.reduces_each_backward = True  # So that the next look finds them level.
        if is_asked:
            self._answers.append(answer)

    def _standing(self, question: _Question) -> _Standing:
        """A script that waits in another call will get no further by itself."""
        reducer, is_away = self._reducer, self._order.is_away
        if question.kind in ("gather", "norms", "shards"):
            buckets = self._groups.get(question.group)
            has_all = not buckets or len(self._edits_of(buckets).edits) >= question.progress
            return _Standing.LEVEL if has_all or not is_away else _Standing.BEHIND
        theirs = question.progress, question.argument
        ours = reducer.passes, -1 if reducer.is_in_pass else self._drops(question.kind)
        if ours < theirs and is_away:
            return _Standing.BEHIND
        return _Standing.AHEAD if ours > theirs or reducer.is_in_pass else _Standing.LEVEL

    def _drops(self, kind: str) -> int:
        return (self._reducer.visible if kind == "reduce" else self._reducer.ungrouped).drops

    def _work_out(self, question: _Question, is_level: bool) -> Any:
        reducer = self._reducer
        if question.kind in ("reduce", "average"):
            if is_level:
                reduce = question.kind == "reduce"
                reducer.reduce_local_sums(CALL) if reduce else reducer.ungrouped.average(CALL)
            return is_level
        reducer.complete_shards()
        if (buckets := self._groups.get(question.group)) is None:
            return None
        edits, scale = self._edits_of(buckets), reducer.scale

        def value(fragment: Fragment) -> torch.Tensor:
            return edits.value(fragment, question.progress, scale)

        if question.kind == "gather":
            return _gather_bucket(buckets[int(question.argument)], value)
        return _gather_norms(buckets, value, question.argument)

    def _edits_of(self, buckets: list[Bucket]) -> PendingEdits:
        return self.edits[buckets[0].group.ranks]


def _gather_bucket(bucket: Bucket, value: Callable[[Fragment], torch.Tensor]) -> torch.Tensor:
    plan, group = bucket.plan, bucket.state_group.through_backend()
    own = group.empty(plan.optimizer_numel, plan.master_dtype)
    for fragment in bucket.used_fragments():
        own[fragment.in_shard] = fragment.info.flatten(value(fragment))
    gathered = group.all_gather(own).wait()
    if bucket.local_grads.buffer.is_in_rank_order:
        return gathered
    shards, starts = gathered.view(group.size, -1), [each.start for each in plan.optimizer_shards]
    return torch.cat([shards[index] for index in sorted(range(group.size), key=starts.__getitem__)])


def _gather_norms(
    buckets: list[Bucket], value: Callable[[Fragment], torch.Tensor], order: float
) -> dict[Fragment, torch.Tensor]:
    """An all-gather rather than an all-reduce, so that all ranks get the same bits."""
    fragments = [fragment for bucket in buckets for fragment in bucket.fragments]
    group = buckets[0].state_group.through_backend()
    own = group.empty(len(fragments), torch.float64).zero_()
    for index, fragment in enumerate(fragments):
        if fragment.numel and fragment.is_used:
            own[index] = torch.linalg.vector_norm(value(fragment), order)
    by_rank = group.all_gather(own).wait().view(group.size, -1)
    return dict(zip(fragments, torch.linalg.vector_norm(by_rank, order, dim=0), strict=True))


def _with_other_parts(
    norms: dict[Fragment, torch.Tensor], order: float
) -> dict[Fragment, torch.Tensor]:
    """The norms of whole parameters. As with DTensors, all ranks that split them must ask."""
    if not (split := [fragment for fragment in norms if fragment.info.split]):
        return norms
    model, own = split[0].bucket.model, torch.stack([norms[fragment] for fragment in split])
    assert model is not None
    parts = get_communicators().order(model.mesh.model).all_gather_object(CALL, own.tolist())
    whole = torch.linalg.vector_norm(own.new_tensor([*parts.values()]), order, dim=0)
    return norms | dict(zip(split, whole, strict=True))
