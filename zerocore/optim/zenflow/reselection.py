"""Packing both sides' state anew for another selection.

The device does it, one buffer of one bucket at a time: the upload of each overlaps the download of
the last. On the host it would take several times as long as an update.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch

from zerocore.accelerator.interface import Event
from zerocore.op_builder import AdamSettings, ops_for
from zerocore.op_builder.columns import ColumnMap, Strip
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.split import Split
from zerocore.optim.zenflow.transfers import gather, gathered, on_device, scatter
from zerocore.zero.edits import checksum
from zerocore.zero.host_copies import host_copies

#: The columns that change sides, by what their two moments are multiplied by.
Rescaled = dict[tuple[float, float], list[Strip]]


class Reselection:
    """`select` for each bucket, then `finish`. No work may be pending."""

    def __init__(self, ratio: float, settings: Sequence[AdamSettings]) -> None:
        self._ratio, self._settings = ratio, settings
        self._leaving: tuple[Event, torch.Tensor] | None = None  # The download under way.

    def select(self, split: Split, scores: Sequence[torch.Tensor]) -> None:
        """Choose the columns of a bucket's parameters, and move the state of both sides."""
        device, host = split.pack()
        rescaled: Rescaled = defaultdict(list)
        for selection, own in zip(split.selections, scores, strict=True):
            self._choose(selection, own, rescaled)
        numel = host.columns.flat_length
        chosen, rest = (
            ColumnMap([each.strip(side) for each in split.selections], numel)
            for side in (True, False)
        )
        moving = {factors: ColumnMap(strips, numel) for factors, strips in rescaled.items()}
        master = device.master.new_empty(chosen.length)
        moments = master.new_empty(2, chosen.length)
        old = zip(split.buffers.adam_state, (device.master, *device.fetch_moments()), strict=True)
        for index, (on_host, selected) in enumerate(old):
            whole = master.new_empty(numel)
            scatter(on_device(on_host[: host.columns.length]), whole, host.columns)
            scatter(selected, whole, device.columns)
            for factors, columns in moving.items() if index else ():
                _scale_columns(whole, columns, factors[index - 1])
            gather(moments[index - 1] if index else master, whole, chosen)
            packed = self._download(on_host[: rest.length], whole, rest)
            if not index:
                master_checksum = checksum(_rounded(packed, split.bucket.plan.dtype))
        device.follow_selection(chosen, master, moments)
        host.follow_selection(rest, master_checksum)

    def finish(self) -> None:
        """Block until the host has its state."""
        if self._leaving is not None:
            self._leaving[0].synchronize()
            self._leaving = None

    def _choose(self, selection: Selection, scores: torch.Tensor, rescaled: Rescaled) -> None:
        """A column that changes sides keeps its bias-corrected moments."""
        settings = self._settings[selection.fragment.info.group_index or 0]
        before = selection.mask
        selection.choose(scores, self._ratio)
        host, device = selection.host_step, selection.device_step
        moves = (selection.mask & ~before, host, device), (before & ~selection.mask, device, host)
        for mask, old, new in moves if settings.bias_correction else ():
            if old not in (0, new) and mask.any():
                betas = settings.beta1, settings.beta2
                first, second = ((1 - beta**new) / (1 - beta**old) for beta in betas)
                rescaled[first, second].append(selection.strip(True)._replace(mask=mask))

    def _download(
        self, target: torch.Tensor, whole: torch.Tensor, columns: ColumnMap
    ) -> torch.Tensor:
        # The stream waits before a source is dropped, as in Note [Downloads].
        if self._leaving is not None:
            self._leaving[0].wait()
            self._leaving = None
        packed = gathered(whole, columns)
        self._leaving = host_copies().to_host(target, packed, is_kept=True), packed
        return packed


def _rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rounded = torch.empty_like(values, dtype=dtype)
    ops_for(values.device).pack(rounded, [0], [values], 1.0)
    return rounded


def _scale_columns(flat: torch.Tensor, columns: ColumnMap, factor: float) -> None:
    ops_for(flat.device).scale([packed := gathered(flat, columns)], factor)
    scatter(packed, flat, columns)
