"""The one Adam step that the host takes for a whole window."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from zerocore.op_builder import AdamSegment, AdamSettings, ops_for
from zerocore.optim.zenflow.selection import Selection


class WindowStep(NamedTuple):
    """What the Adam op is given, besides the window's sum and the state."""

    settings: AdamSettings
    multiplier: float
    host_step: int  # The parameter's count afterwards.

    def take(self, segments: Sequence[AdamSegment]) -> None:
        ops_for(segments[0].master.device).adam(segments, self.settings, self.multiplier)


class Window(NamedTuple):
    """A window that closes now."""

    settings: Sequence[AdamSettings]  # Each group's.
    length: int
    is_compensated: bool  # Whether its update stands for that many steps, rather than one.

    def step_for(self, selection: Selection) -> WindowStep:
        """For a parameter that was used in it."""
        own = self.settings[selection.fragment.info.group_index or 0]
        steps = self.length if self.is_compensated else 1
        settings = replace(own, adopt_weight_edits=False, steps=steps)
        return WindowStep(settings, 1 / self.length, selection.host_step + steps)
