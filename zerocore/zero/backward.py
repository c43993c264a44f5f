"""The backward pass now running: who takes part in it, and when it is over.

One pass may cross several engines, and may be started by `engine.backward`, `loss.backward` or
`torch.autograd.grad`, so this state belongs to the process.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from zerocore.comm.order import Order
from zerocore.torch_internals import after_graph_task, current_autograd_node, current_graph_task


class Participant(Protocol):
    """Something with work to do when the pass ends."""

    #: Whether it needs the peers' weights alone, and none of their gradients.
    only_reads: bool

    def finish_backward(self) -> list[Order]:
        """Do it, and return the orders whose other ranks may still need this one."""

    def after_backward(self) -> None:
        """Called once those ranks have finished too."""


class Editable(Protocol):
    """Something that holds the script's edits to gradients."""

    def apply_edits(self) -> None:
        """Put them into effect, since more gradients are about to be added."""


class BackwardPass:
    """Collects participants as autograd reaches them, and finishes them after the last node."""

    def __init__(self) -> None:
        #: The scale that each loss scaler, by id, has put on this pass's loss.
        self.loss_scales: dict[int, float] = {}
        self.divides_by_accumulation = True
        self.before_next: weakref.WeakSet[Editable] = weakref.WeakSet()
        self._participants: dict[Participant, None] = {}
        self._watched_tasks: set[int] = set()
        self._is_managed = False

    @property
    def is_running(self) -> bool:
        """Whether autograd has called the code that is asking."""
        return current_graph_task() != -1

    def join(self, participant: Participant) -> None:
        """Have `participant` finished once, when the outermost graph task ends."""
        if self.before_next:
            self._apply_edits()
        self._participants[participant] = None
        if not self._is_managed:
            self._watch_current_task()

    @contextmanager
    def managed(self, divides_by_accumulation: bool) -> Iterator[None]:
        """A block that runs one pass, and whose end is the end of that pass."""
        self._apply_edits()
        self._is_managed = True
        self.divides_by_accumulation = divides_by_accumulation
        try:
            yield
            self._finish()
        finally:
            self._is_managed = False
            self.divides_by_accumulation = True
            self.loss_scales.clear()

    def _apply_edits(self) -> None:
        waiting, self.before_next = list(self.before_next), weakref.WeakSet()
        for each in waiting:
            each.apply_edits()

    def _watch_current_task(self) -> None:
        task = current_graph_task()
        if task not in self._watched_tasks:
            self._watched_tasks.add(task)
            after_graph_task(self._on_task_end)

    def _on_task_end(self) -> None:
        # A node that is still running has started this task, as reentrant checkpointing does.
        outer_node = current_autograd_node()
        if outer_node is None:
            self._finish()
        else:
            outer_node.register_hook(lambda *_: self._watch_current_task())

    def _finish(self) -> None:
        only_read: dict[Order, bool] = {}
        participants = list(self._participants)
        try:
            for participant in participants:
                for order in participant.finish_backward():
                    only_read[order] = only_read.get(order, True) and participant.only_reads
        finally:
            self._participants.clear()
            self._watched_tasks.clear()
            self.loss_scales.clear()
        for order in sorted(only_read, key=lambda each: each.ranks):
            order.end_pass(backward=True, only_read=only_read[order])
        for participant in participants:
            participant.after_backward()


backward_pass = BackwardPass()
