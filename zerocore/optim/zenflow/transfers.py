"""Moving columns between flat buffers and packed ones, and between the device and the host."""

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.op_builder import ops_for
from zerocore.op_builder.columns import ColumnMap
from zerocore.zero.host_copies import host_copies


def gather(packed: torch.Tensor, flat: torch.Tensor, columns: ColumnMap) -> None:
    """Copy the map's elements out of `flat`, on whichever side both buffers are."""
    ops_for(flat.device).columns.gather(packed, flat, columns)


def scatter(packed: torch.Tensor, flat: torch.Tensor, columns: ColumnMap) -> None:
    """Copy them back."""
    ops_for(flat.device).columns.scatter(packed, flat, columns)


def gathered(flat: torch.Tensor, columns: ColumnMap) -> torch.Tensor:
    """The map's elements in a new buffer beside `flat`."""
    gather(packed := flat.new_empty(columns.length), flat, columns)
    return packed


def on_device(source: torch.Tensor) -> torch.Tensor:
    """A copy of host memory, ready for the current stream."""
    target = torch.empty_like(source, device=get_accelerator().device())
    host_copies().to_device(target, source).wait()
    return target


def on_host(source: torch.Tensor, pinned: bool = False) -> torch.Tensor:
    """A copy of device memory, ready for the host."""
    flat = get_accelerator().empty_host(source.numel(), source.dtype, pinned, transient=True)
    target = flat.view(source.shape)
    host_copies().to_host(target, source).synchronize()
    return target


def download(packed: torch.Tensor, flat: torch.Tensor, columns: ColumnMap, ready: Event) -> Event:
    """Start a `gather` to the host, beside what follows `ready`. `flat` may then be dropped."""
    with host_copies().among_downloads(flat, ready):
        return host_copies().to_host(packed, gathered(flat, columns), is_kept=True)


def upload(packed: torch.Tensor, flat: torch.Tensor, columns: ColumnMap) -> Event:
    """Start a `scatter` from the host, beside the work to come."""
    with host_copies().among_uploads():
        host_copies().to_device(arrival := flat.new_empty(columns.length), packed)
        scatter(arrival, flat, columns)
        return get_accelerator().current_stream().record_event()
