"""The order of ZenFlow's work in a step. docs/zenflow.md defines the numbers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from fractions import Fraction
from typing import Any

import torch
import torch.distributed as dist

from zerocore.accelerator import get_accelerator
from zerocore.config.zero import ZenFlowConfig
from zerocore.errors import ZerocoreError
from zerocore.log import logger
from zerocore.op_builder import AdamSettings
from zerocore.optim.adam import adam_settings
from zerocore.optim.zenflow.host_side import HostSide
from zerocore.optim.zenflow.pending import PendingUpdates, Settings
from zerocore.optim.zenflow.reselection import select
from zerocore.optim.zenflow.schedule import LONGEST_AUTO_WINDOW, Position, steps_between_selections
from zerocore.optim.zenflow.selection import Selection, column_scores
from zerocore.optim.zenflow.split import Split
from zerocore.optim.zenflow.state_dict import StateDicts, add_change
from zerocore.optim.zenflow.window import Window
from zerocore.optim.zenflow.worker import Worker
from zerocore.zero.bucket import Bucket
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import FragmentState, ShardOptimizer
from zerocore.zero.params import Fragment
from zerocore.zero.store import Category, Tier


class ZenFlow(ShardOptimizer):
    """Warm-up is the same path, with no column selected and windows of one step."""

    def __init__(
        self,
        source: torch.optim.Optimizer,
        model: ShardedModel,
        config: ZenFlowConfig,
        worker: Worker,
        steps_per_epoch: int | None,
    ) -> None:
        super().__init__(source, model)
        self.config, self.worker = config, worker
        self.selection_interval = steps_between_selections(config, steps_per_epoch)
        self.position = Position()
        self._splits: dict[Bucket, Split] = {
            bucket: Split(bucket, worker, config.offload) for bucket in model.trained_buckets
        }
        self._overwritten: set[Fragment] = set()
        self._pending = PendingUpdates(
            model.order, list(self._splits), self._preview, self._settings, self._has_pending_work
        )
        self.state_dicts = StateDicts(model.module)

    def update(self, multiplier: float) -> None:
        self._check_worker()
        self.state_dicts.release_copies()
        with self._changing_state():
            self._update(multiplier)

    def _update(self, multiplier: float) -> None:
        position, settings = self.position, self._settings()
        is_warming_up = position.steps < self.config.full_warm_up_rounds
        selects = not is_warming_up and position.steps >= position.next_selection
        holds_vote = not is_warming_up and self.config.update_interval == "auto"
        scores = self._scores(multiplier) if selects or holds_vote else {}
        if selects:
            self._land_everything(settings)
            self._select(scores, settings)

        position.steps += 1
        position.window_length += 1
        if holds_vote:
            closes = self._vote(scores) or position.window_length >= LONGEST_AUTO_WINDOW
        else:
            closes = is_warming_up or position.window_length >= int(self.config.update_interval)

        sides = [split.pack() for split in self._splits.values()]
        for device, _ in sides:
            device.step(settings, multiplier)
        if closes:
            self._land_result()
        for device, _ in sides:
            device.finish_step()
        self._add_gradients([host for _, host in sides], multiplier, closes)
        if closes:
            self._close_window(settings, wait=is_warming_up or not self.config.overlap_step)

    def _add_gradients(self, hosts: Sequence[HostSide], multiplier: float, closes: bool) -> None:
        """The device is idle until `step` returns, so even the copies are queued by the worker."""
        worker, ready = self.worker, get_accelerator().current_stream().record_event()
        is_urgent = closes or self.model.has_step_hooks  # A hook may edit the gradient.
        additions = [host.take_gradient(multiplier, ready, is_urgent) for host in hosts]

        def add_up() -> None:
            for each in additions:
                each.fetch()
            for each in additions:
                each.add()

        worker.wait([worker.last_addition])  # Or gradients could pile up on the device.
        job = worker.add_up(add_up)
        if self.model.has_step_hooks:
            worker.wait([job])

    def flush(self) -> None:
        if self.model.is_closed or not self._has_pending_work():
            return
        self.model.check_on_device("flush()")
        with self.model.collectives.writing_shards("flush"), self._changing_state():
            self.model.adopt_edits()
            self.state_dicts.release_copies()
            self._land_everything(self._settings())
        self.model.all_gather_params("flush")

    def flush_for_destroy(self) -> None:
        is_failing = sys.exc_info()[1] is not None or self.model.order.channel.failure is not None
        if dist.is_initialized() and not is_failing:
            try:
                self.flush()
            except ZerocoreError as error:
                logger.warning("destroy() drops the updates that ZenFlow has pending. %s", error)

    def flushed_master(self, fragment: Fragment) -> torch.Tensor | None:
        if not self._is_pending(fragment):
            return None
        master, split = self.snapshot(fragment).master, self._splits[fragment.bucket]
        before, after = split.preview(fragment, self._window(self._settings()))
        return torch.where(before == after, master, after)

    def with_pending(self, fragment: Fragment, weights: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            if not self._is_pending(fragment) or (rows := self._pending.fetch(fragment)) is None:
                return weights
            info = fragment.info
            return info.unflatten(add_change(info.flatten(weights), *rows)).detach()

    def note_overwritten(self, fragment: Fragment) -> None:
        """The script has loaded the parameter, so its pending updates are void.

        They are dropped only later, since a peer may have yet to save the old weights.
        """
        self._overwritten.add(fragment)

    def snapshot(self, fragment: Fragment) -> FragmentState:
        with self._changing_state():
            state = self._splits[fragment.bucket].snapshot(fragment)
        if self.worker.failure is not None:
            raise _worker_error(f"on this rank: {self.worker.failure!r}") from self.worker.failure
        return state

    def restore(self, fragment: Fragment, state: FragmentState) -> None:
        with self._changing_state():
            self._splits[fragment.bucket].restore(fragment, state)

    def shared_state(self) -> dict[str, Any]:
        return {"zenflow.position": asdict(self.position)}

    def load_shared_state(self, state: dict[str, Any]) -> None:
        self.position = Position(**state.get("zenflow.position", {}))

    def discard_pending(self) -> None:
        self.state_dicts.release_copies()
        with self._changing_state():
            for split in self._splits.values():
                split.discard_pending()
        self.worker.failure = None

    def move_state(self, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        with self._changing_state():
            for split in self._splits.values():
                split.make_whole()

    def other_tensors(self) -> Iterator[tuple[Category, Tier, torch.Tensor]]:
        for split in self._splits.values():
            yield from (("optimizer", *each) for each in split.selected_tensors())

    def close(self) -> None:
        with self.model.order.lock:
            self._pending.close()
            self._splits.clear()
        self.state_dicts.close()

    @contextmanager
    def _changing_state(self) -> Iterator[None]:
        """A block in which no peer's question is answered; see Note [Pending updates]."""
        with self.model.order.lock:
            self._pending.forget_answers()
            while self._overwritten:
                fragment = self._overwritten.pop()
                self._splits[fragment.bucket].discard_pending_of(fragment)
            yield

    def _is_pending(self, fragment: Fragment) -> bool:
        """Whether a flush could change the parameter. It is the same on all its ranks."""
        selection = self._splits[fragment.bucket].selections[fragment.index]
        is_waiting = selection.in_window or self.position.has_pending_result
        return selection.has_rest and is_waiting and fragment not in self._overwritten

    def _preview(self, bucket: Bucket, settings: Settings) -> torch.Tensor | None:
        split, plan = self._splits[bucket], bucket.plan
        rows = torch.zeros(2, plan.optimizer_numel, dtype=plan.dtype, device="cpu")
        for each in bucket.fragments:
            rows[:, each.in_shard] = split.preview(each, self._window(settings))
        return rows if self.worker.failure is None else None

    def _settings(self) -> Settings:
        return tuple(adam_settings(group) for group in self.source.param_groups)

    def _window(self, settings: Sequence[AdamSettings]) -> Window:
        return Window(settings, self.position.window_length, self.config.compensate_interval)

    def _scores(self, multiplier: float) -> dict[Selection, torch.Tensor]:
        splits = sorted(self._splits.values(), key=lambda split: split.bucket.key)
        selections = [selection for split in splits for selection in split.selections]
        return dict(zip(selections, column_scores(selections, multiplier), strict=True))

    def _select(
        self, scores: dict[Selection, torch.Tensor], settings: Sequence[AdamSettings]
    ) -> None:
        for split in self._splits.values():
            own = [scores[each] for each in split.selections]
            select(split, own, self.config.topk_ratio, settings)
        self.position.next_selection = self.position.steps + self.selection_interval

    def _vote(self, scores: dict[Selection, torch.Tensor]) -> bool:
        """Whether enough of the job's matrices want the window closed. Collective."""
        ayes = voters = Fraction()
        for selection, own in scores.items():
            if selection.has_selected and selection.has_rest:
                selection.note_norms(own)
                fragment = selection.fragment
                # Each rank that holds a matrix casts a part of its vote.
                weight = Fraction(1, fragment.bucket.group.size * fragment.copies)
                voters += weight
                ayes += weight * selection.votes(self.position.window_length)
        tallies = self.model.mesh.control("step").all_gather_object((str(ayes), str(voters)))
        columns = zip(*tallies.values(), strict=True)
        all_ayes, all_voters = (sum(map(Fraction, column)) for column in columns)
        return all_ayes >= Fraction(str(self.config.auto_ratio)) * all_voters

    def _has_pending_work(self) -> bool:
        return self.position.window_length > 0 or self.position.has_pending_result

    def _land_everything(self, settings: Sequence[AdamSettings]) -> None:
        if self._has_pending_work():
            for split in self._splits.values():
                split.pack().host.wait_for_worker()
            self._land_result()
            self._close_window(settings, wait=True)

    def _land_result(self) -> None:
        """Install the last window's result, if there is one, on top of the script's edits."""
        hosts = self._wait_for_hosts()
        checksums = [host.checksum_now() for host in hosts]  # All first, to wait only once.
        for split, host, checksum in zip(self._splits.values(), hosts, checksums, strict=True):
            host.adopt_edits(checksum, split.take_note_of_edits())
        for host in hosts:
            host.install()

    def _close_window(self, settings: Sequence[AdamSettings], wait: bool) -> None:
        for split in self._splits.values():
            split.pack().host.start_update(self._window(settings))
        self.position.window_length, self.position.has_pending_result = 0, not wait
        for host in self._wait_for_hosts() if wait else ():
            host.install()

    def _wait_for_hosts(self) -> list[HostSide]:
        hosts = [split.pack().host for split in self._splits.values()]
        for host in hosts:
            host.wait_for_result()
        self._check_worker()
        return hosts

    def _check_worker(self) -> None:
        """Raise on all ranks if a job has failed on any. Collective."""
        failure = self.worker.failure
        reports = self.model.mesh.control("step").all_gather_object(failure and repr(failure))
        for rank, report in reports.items():
            if report:
                raise _worker_error(f"on rank {rank}: {report}") from failure


def _worker_error(where_and_what: str) -> ZerocoreError:
    return ZerocoreError(
        f"ZenFlow's host update failed {where_and_what}. The optimizer's state is incomplete: "
        "remove the cause, and resume from a checkpoint."
    )
