"""The gradient accumulation window."""

from dataclasses import dataclass


@dataclass
class Accumulation:
    """Where the current micro-batch stands in its window."""

    steps: int
    managed: bool = True  # If false, the script counts micro-batches and every `step` updates.
    micro_steps: int = 0
    forced_boundary: bool | None = None
    syncing: bool = True  # False inside `no_sync`.
    reduces_at_boundary: bool = True  # If false, stages 0 and 1 reduce only in `step`.
    _window_start: int = 0

    @property
    def is_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        if self.forced_boundary is not None:
            return self.forced_boundary
        return not self.managed or self.position == self.steps - 1

    @property
    def position(self) -> int:
        """How many micro-batches of the current window have ended."""
        return (self.micro_steps - self._window_start) % self.steps

    def resume(self, micro_steps: int, position: int) -> None:
        """Go on from a checkpoint."""
        self.micro_steps, self._window_start = micro_steps, micro_steps - position

    def resize(self, steps: int) -> None:
        """Start counting windows of another length, from this micro-batch."""
        self.steps = steps
        self._window_start = self.micro_steps
