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


def window_step(selection: Selection, settings: Sequence[AdamSettings], length: int) -> WindowStep:
    """For a parameter that was used in a window of `length` steps. `settings` has each group's."""
    own = settings[selection.fragment.info.group_index or 0]
    return WindowStep(replace(own, adopt_weight_edits=False), 1 / length, selection.host_step + 1)
