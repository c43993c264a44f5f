"""The order of ZenFlow's work in a step. docs/zenflow.md defines the numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from fractions import Fraction
from typing import Any, cast

import torch

from zerocore.config.zero import ZenFlowConfig
from zerocore.errors import ZerocoreError
from zerocore.op_builder import AdamSettings
from zerocore.optim.adam import adam_settings
from zerocore.optim.interface import PENDING_MASTER, PieceState, ShardOptimizer
from zerocore.optim.zenflow.ferry import Ferry
from zerocore.optim.zenflow.host_side import HostSide
from zerocore.optim.zenflow.schedule import LONGEST_AUTO_WINDOW, Position, steps_between_selections
from zerocore.optim.zenflow.selection import Selection, column_scores
from zerocore.optim.zenflow.split import Split
from zerocore.optim.zenflow.worker import BackgroundWorker, Worker
from zerocore.zero.bucket import Bucket, Piece
from zerocore.zero.model import ShardedModel
from zerocore.zero.offload import ZenFlowBucket


class ZenFlow(ShardOptimizer):
    """Warm-up is the same path, with no column selected and windows of one step."""

    def __init__(
        self,
        source: torch.optim.Optimizer,
        model: ShardedModel,
        config: ZenFlowConfig,
        steps_per_epoch: Callable[[], int | None],
    ) -> None:
        self.selection_interval = steps_between_selections(config, steps_per_epoch())
        super().__init__(source, model)
        self.config = config
        self.position = Position()
        training_share = config.pt_reserved_cores_perc
        self.worker = BackgroundWorker(training_share) if config.overlap_step else Worker()
        self._ferry = Ferry(any(each.weights.plan.offload.pin_state for each in model.buckets))
        self._splits: dict[Bucket, Split] = {
            bucket: Split(bucket, self.worker, self._ferry, config.offload)
            for bucket in cast(list[ZenFlowBucket], model.buckets)
        }
        model.on_close.callback(self._close)
        for piece in model.pieces():
            if piece.state:  # From steps that the optimizer took before `initialize`.
                self._splits[piece.bucket].restore(piece, super().snapshot(piece))
                piece.state = {}

    def update(self, multiplier: float) -> None:
        self._check_worker()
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
        for device, host in reversed(sides):  # In the order in which backward will want them back.
            device.finish_step()
            host.add_gradient(multiplier)
        if closes:
            self._close_window(settings, wait=is_warming_up or not self.config.overlap_step)

    def flush(self) -> None:
        if self.model.is_closed or not self._has_pending_work():
            return
        self.model.check_on_device("flush()")
        with self.model.coordinator.fence("flush"):
            self.model.settle()
            self._land_everything(self._settings())
        self.model.refresh_weights("flush")

    def snapshot(self, piece: Piece) -> PieceState:
        state = self._splits[piece.bucket].snapshot(piece)
        if self.worker.failure is not None:
            raise _worker_error(f"on this rank: {self.worker.failure!r}") from self.worker.failure
        return state

    def restore(self, piece: Piece, state: PieceState) -> None:
        self._splits[piece.bucket].restore(piece, state)

    def write_state(self, piece: Piece, key: str, value: torch.Tensor) -> None:
        self.snapshot(piece).elements[key].copy_(value)

    def exported_master(self, piece: Piece) -> torch.Tensor:
        state = self.snapshot(piece)
        return state.elements.get(PENDING_MASTER, state.master)

    def shared_state(self) -> dict[str, Any]:
        return {"zenflow.position": asdict(self.position)}

    def load_shared_state(self, state: dict[str, Any]) -> None:
        for split in self._splits.values():
            split.discard_pending()
        self.worker.failure = None
        self.position = Position(**state.get("zenflow.position", {}))

    def leave_device(self) -> None:
        for split in self._splits.values():
            split.make_whole()
        self._ferry.release()

    def holdings(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        for split in self._splits.values():
            yield from (("optimizer", tensor, on_host) for tensor, on_host in split.tensors())
        yield from (("buffers", tensor, on_host) for tensor, on_host in self._ferry.tensors())

    def _settings(self) -> list[AdamSettings]:
        return [adam_settings(group) for group in self.source.param_groups]

    def _scores(self, multiplier: float) -> dict[Selection, torch.Tensor]:
        splits = sorted(self._splits.values(), key=lambda split: split.bucket.weights.key)
        selections = [selection for split in splits for selection in split.selections]
        return dict(zip(selections, column_scores(selections, multiplier), strict=True))

    def _select(
        self, scores: dict[Selection, torch.Tensor], settings: Sequence[AdamSettings]
    ) -> None:
        for selection, own in scores.items():
            piece, ratio = selection.piece, self.config.topk_ratio
            group_settings = settings[piece.entry.group_index or 0]
            self._splits[piece.bucket].select(piece.index, own, ratio, group_settings)
        self.position.next_selection = self.position.steps + self.selection_interval

    def _vote(self, scores: dict[Selection, torch.Tensor]) -> bool:
        """Whether enough of the job's matrices want the window closed. Collective."""
        ayes = voters = Fraction()
        for selection, own in scores.items():
            if selection.has_selected and selection.has_rest:
                selection.note_norms(own)
                piece = selection.piece  # Each rank that holds a matrix casts a part of its vote.
                weight = Fraction(1, piece.bucket.group.size * piece.copies)
                voters += weight
                ayes += weight * selection.votes(self.position.window_length)
        tallies = self.model.topology.gather_everywhere("step", (ayes, voters)).values()
        all_ayes, all_voters = map(sum, zip(*tallies, strict=True))
        return all_ayes >= Fraction(str(self.config.auto_ratio)) * all_voters

    def _has_pending_work(self) -> bool:
        return self.position.window_length > 0 or self.position.has_pending_result

    def _land_everything(self, settings: Sequence[AdamSettings]) -> None:
        if self._has_pending_work():
            self._land_result()
            self._close_window(settings, wait=True)

    def _land_result(self) -> None:
        """Install the last window's result, if there is one, on top of the script's edits."""
        hosts = self._wait_for_hosts()
        checksums = [host.checksum_now() for host in hosts]  # All first, to wait only once.
        for host, checksum in zip(hosts, checksums, strict=True):
            host.adopt_edits(checksum)
        for host in hosts:
            host.install()

    def _close_window(self, settings: Sequence[AdamSettings], wait: bool) -> None:
        for split in reversed(self._splits.values()):
            split.pack().host.start_update(settings, self.position.window_length)
        self.position.window_length, self.position.has_pending_result = 0, not wait
        for host in self._wait_for_hosts() if wait else ():
            host.install()

    def _wait_for_hosts(self) -> list[HostSide]:
        hosts = [split.pack().host for split in self._splits.values()]
        for host in hosts:
            host.wait()
        self._check_worker()
        return hosts

    def _check_worker(self) -> None:
        """Raise on all ranks if a job has failed on any. Collective."""
        failure = self.worker.failure
        reports = self.model.topology.gather_everywhere("step", failure and repr(failure))
        for rank, report in reports.items():
            if report:
                raise _worker_error(f"on rank {rank}: {report}") from failure

    def _close(self) -> None:
        self.worker.close()
        self._splits.clear()
        self._ferry.release()


def _worker_error(where_and_what: str) -> ZerocoreError:
    return ZerocoreError(
        f"ZenFlow's host update failed {where_and_what}. The optimizer's state is incomplete: "
        "remove the cause, and resume from a checkpoint."
    )
