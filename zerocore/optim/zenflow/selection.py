"""Which columns of a parameter are selected, and the measurements that decide it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from zerocore.op_builder import ops_for
from zerocore.op_builder.columns import ColumnSegment, Strip
from zerocore.zero.host_copies import host_copies
from zerocore.zero.params import Fragment


@dataclass(eq=False)
class Selection:
    """One parameter's columns and counts. All but `fragment` is equal on all its ranks."""

    fragment: Fragment
    mask: torch.Tensor  # A bool for each column. All are false until the first selection.
    host_step: int = 0
    device_step: int = 0
    in_window: bool = False  # Whether it has had a gradient in the open window.
    selected_norms: float = 0.0  # The window's sum of the selected columns' mean norm,
    other_norms: float = 0.0  # and of the other columns'.

    @classmethod
    def of(cls, fragment: Fragment, saved: dict[str, Any]) -> "Selection":
        """From what `saved` returned, from plain Adam's step count, or from nothing."""
        info, step = fragment.info, int(saved.get("step", 0))
        if "zenflow.mask" not in saved:
            width = info.numel // info.shape[0] if len(info.shape) > 1 and info.numel else 1
            return cls(fragment, torch.zeros(width, dtype=torch.bool, device="cpu"), step)
        counts = (saved[f"zenflow.{key}"] for key in ("host_step", "device_step", "in_window"))
        mask = saved["zenflow.mask"].to("cpu", copy=True)
        return cls(fragment, mask, *counts, *saved["zenflow.norms"].tolist())  # type: ignore[arg-type]

    def __post_init__(self) -> None:
        self._count = int(self.mask.sum())

    @property
    def has_selected(self) -> bool:
        """Whether the device updates some of the parameter."""
        return self._count > 0

    @property
    def has_rest(self) -> bool:
        """Whether the host does."""
        return self._count < len(self.mask)

    @property
    def has_moments(self) -> bool:
        """Whether either side has updated the parameter."""
        return self.host_step + self.device_step > 0

    def saved(self) -> dict[str, Any]:
        """The values to keep in a checkpoint."""
        norms = [self.selected_norms, self.other_norms]
        step = self.host_step if self.has_rest else self.device_step
        return {
            **({"step": step} if self.has_moments else {}),
            "zenflow.mask": self.mask,
            "zenflow.host_step": self.host_step,
            "zenflow.device_step": self.device_step,
            "zenflow.in_window": self.in_window,
            "zenflow.norms": torch.tensor(norms, dtype=torch.float64, device="cpu"),
        }

    def strip(self, selected: bool) -> Strip:
        """Where one side's elements lie in the optimizer shard."""
        fragment = self.fragment
        elements = range(fragment.elements.start, fragment.elements.stop)
        return Strip(fragment.in_shard.start, elements, self.mask if selected else ~self.mask)

    def choose(self, scores: torch.Tensor, ratio: float) -> None:
        """Select the columns with the top scores: ties go to the lower index, and NaN is last."""
        if not self.has_selected:
            self.device_step = self.host_step
        # As a decimal, since 0.29 * 100 is below 29 in binary.
        self._count = max(1, math.floor(Fraction(str(ratio)) * len(scores)))
        order = scores.nan_to_num(-1.0, posinf=math.inf).argsort(descending=True, stable=True)
        self.mask = torch.zeros_like(self.mask).index_fill_(0, order[: self._count], True)

    def note_norms(self, scores: torch.Tensor) -> None:
        """Add a step's mean column norms to the window's."""
        others, selected = np.bincount(self.mask.numpy(), np.sqrt(scores.numpy())).tolist()
        self.selected_norms += selected / self._count
        self.other_norms += others / (len(self.mask) - self._count)

    def votes(self, window_length: int) -> bool:
        """Whether the other columns have built up as much as a selected one gets in a step."""
        return self.other_norms >= self.selected_norms / window_length

    def open_window(self) -> None:
        """Forget the window that has closed."""
        self.in_window, self.selected_norms, self.other_norms = False, 0.0, 0.0


def column_scores(selections: Sequence[Selection], multiplier: float) -> list[torch.Tensor]:
    """Each column's sum of squared gradients over all ranks, on the host. Collective.

    Ranks must list the parameters that they share in the same order, and group after group.
    """
    scores: list[torch.Tensor] = []
    for _, sharing in itertools.groupby(selections, lambda each: each.fragment.bucket.group.ranks):
        members = list(sharing)
        group, widths = members[0].fragment.bucket.group, [len(each.mask) for each in members]
        sums = torch.zeros(sum(widths), dtype=torch.float64, device=group.device)
        segments = [
            ColumnSegment(each.fragment.grad, each.fragment.elements.start, own)
            for each, own in zip(members, sums.split(widths), strict=True)
            if each.fragment.is_used and len(own) > 1
        ]
        ops_for(group.device).columns.sum_squares(segments)
        total = group.all_reduce(sums).wait()
        on_host = torch.empty_like(total, device="cpu")
        host_copies().to_host(on_host, total).synchronize()
        scores += on_host.mul_(multiplier**2).split(widths)
    return scores
