"""Choosing a bucket's columns anew, and packing both sides' state for them in one pass."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from zerocore.accelerator import get_accelerator
from zerocore.op_builder import AdamSettings, ops_for
from zerocore.op_builder.columns import ColumnMap, Packed, Strip
from zerocore.optim.zenflow.selection import Selection
from zerocore.optim.zenflow.split import Split
from zerocore.optim.zenflow.transfers import gathered, on_device, on_host, scatter


def select(
    split: Split, scores: Sequence[torch.Tensor], ratio: float, settings: Sequence[AdamSettings]
) -> None:
    """`scores` has each parameter's, and `settings` each group's. No work may be pending."""
    (device, host), buffers, selections = split.pack(), split.buffers, split.selections
    host.wait_for_result()
    for selection, own in zip(selections, scores, strict=True):
        selection.choose(own, ratio)
    chosen, rest = (
        ColumnMap([each.strip(side) for each in selections], host.columns.flat_length)
        for side in (True, False)
    )
    moments = device.fetch_moments()
    _rescale(moments, device.columns, rest, selections, settings, to_host=True)
    old = on_host(device.master, buffers.is_pinned), *on_host(moments, buffers.is_pinned)
    new = get_accelerator().empty_host(3 * chosen.length, moments.dtype, buffers.is_pinned, True)
    new = new.view(3, chosen.length)
    for index, state in enumerate(buffers.adam_state):
        sources = (
            Packed(state[: host.columns.length], host.columns),
            Packed(old[index], device.columns),
        )
        targets = Packed(buffers.window_sum[: rest.length], rest), Packed(new[index], chosen)
        ops_for(state.device).columns.repack(targets, sources)
        buffers.replace_with_sum(index)
    moments = on_device(new[1:])
    _rescale(moments, chosen, host.columns, selections, settings, to_host=False)
    device.follow_selection(chosen, on_device(new[0]), moments)
    host.follow_selection(rest)


def _rescale(
    moments: torch.Tensor,
    selected: ColumnMap,
    unselected: ColumnMap,
    selections: Sequence[Selection],
    settings: Sequence[AdamSettings],
    to_host: bool,
) -> None:
    """The columns in both maps change sides, and keep their bias-corrected moments."""
    by_factors: dict[tuple[float, ...], list[Strip]] = defaultdict(list)
    for index, each in enumerate(selections):
        own = settings[each.fragment.info.group_index or 0]
        steps = each.host_step, each.device_step
        old, new = reversed(steps) if to_host else steps
        if old in (0, new) or not own.bias_correction:
            continue
        # The packed buffer is itself a matrix, of the selected columns.
        span, first = selected.spans[index], selected.firsts[index]
        moving = unselected.strips[index].mask[selected.strips[index].mask]
        if moving.any():
            factors = tuple((1 - beta**new) / (1 - beta**old) for beta in (own.beta1, own.beta2))
            elements = range(first, first + span.stop - span.start)
            by_factors[factors].append(Strip(span.start, elements, moving))
    for factors, strips in by_factors.items():
        columns = ColumnMap(strips, selected.length)
        for moment, factor in zip(moments, factors, strict=True):
            ops_for(moment.device).scale([packed := gathered(moment, columns)], factor)
            scatter(packed, moment, columns)
