"""Making one step of `engine.step()` and `optimizer.step()`, for a script that calls both."""

from typing import Literal

from zerocore.zero.grads.reducer import Reducer


class StepCalls:
    """The calls alternate, so ranks agree even where one has skipped its backward."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer, self._passes = reducer, 0
        self._passes_at_update = 0
        self._unpaired: str | None = None
        self._has_engine_stepped = False

    def is_repeat(self, caller: Literal["engine", "optimizer"]) -> bool:
        """Note a call. Whether the other one has just ended this micro-batch."""
        is_repeat = self._unpaired not in (None, caller) and self._passes == self._reducer.passes
        self._unpaired, self._passes = None if is_repeat else caller, self._reducer.passes
        self._has_engine_stepped |= caller == "engine"
        return is_repeat

    def end_window(self) -> int:
        """Note an update. Returns the backward passes since the last."""
        before, self._passes_at_update = self._passes_at_update, self._reducer.passes
        return self._passes_at_update - before

    def backwards_alone(self) -> int:
        """The micro-batches since the last call, if the script does not end each one itself."""
        return 0 if self._has_engine_stepped else self._reducer.passes - self._passes
