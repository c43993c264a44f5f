"""Saves that go on while training does."""

import pickle
import secrets
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from zerocore.checkpoint.team import Team
from zerocore.comm.world import get_timeout
from zerocore.errors import CheckpointError
from zerocore.log import logger


class SaveHandle:
    """A save in the background. Any rank may ask about it, without the others."""

    def __init__(self, save: Callable[[], None]) -> None:
        self.was_awaited = False
        self._error: Exception | None = None
        # Python waits for a thread that is no daemon before it exits.
        self._thread = threading.Thread(target=self._run, args=(save,), daemon=False)
        self._thread.start()

    def done(self) -> bool:
        """Whether the save has been published, or has failed."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is published, or raise what stopped it."""
        self._thread.join()
        self.was_awaited = True
        if self._error is not None:
            raise CheckpointError(f"A background save failed: {self._error}") from self._error

    def _run(self, save: Callable[[], None]) -> None:
        try:
            save()
        except Exception as error:
            self._error = error
            logger.error("A background save failed: %s", error)  # The script may never ask.


class SideChannel:
    """Messages between the ranks' background threads, which must not use the coordinator.

    torch.distributed does not know its group, so a save outlives `destroy_process_group`.
    """

    def __init__(self, team: Team) -> None:
        names = team.share(secrets.token_hex)
        self._ranks = list(names)
        if len(names) > 1:
            store = dist.PrefixStore(min(names.values()), dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
            index = self._ranks.index(team.rank)
            self._group: Any = dist.ProcessGroupGloo(store, index, len(names), get_timeout())

    def gather(self, call: str, payload: Any) -> dict[int, Any]:
        """Each rank's payload."""
        if len(self._ranks) == 1:
            return {self._ranks[0]: payload}
        data = pickle.dumps(payload)
        longest = max(map(int, self._exchange(b"%20d" % len(data))))
        return dict(
            zip(self._ranks, map(pickle.loads, self._exchange(data.ljust(longest))), strict=True)
        )

    def _exchange(self, data: bytes) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in self._ranks]
        self._group.allgather([everyone], [mine]).wait()
        return [each.numpy().tobytes() for each in everyone]
