"""Moving the unselected elements between the device's flat buffers and the host's packed ones."""

import torch

from zerocore.accelerator import get_accelerator
from zerocore.accelerator.interface import Event
from zerocore.op_builder import ops_for
from zerocore.op_builder.columns import ColumnMap
from zerocore.zero.host_copies import host_copies
from zerocore.zero.store import Tier


class Staging:
    """Takes one bucket at a time through buffers that all share, so its users must take turns."""

    def __init__(self, pinned: bool) -> None:
        self._accelerator = get_accelerator()
        self._stream = self._accelerator.Stream()
        self._pinned = pinned
        self._buffers: dict[tuple[bool, torch.dtype], torch.Tensor] = {}

    def pick(self, flat: torch.Tensor, columns: ColumnMap, on_host: bool = False) -> torch.Tensor:
        """The map's elements, on the side where `flat` is. They last until the next call."""
        packed = self._buffer(columns.length, flat.dtype, on_host)
        gather(packed, flat, columns)
        return packed

    def prepare(self, length: int, *dtypes: torch.dtype) -> Event:
        """On the training stream, allocate for a `fetch` and mark the point that it follows."""
        for dtype in dtypes:
            self._buffer(length, dtype, on_host=False)
        return self._accelerator.current_stream().record_event()

    def fetch(
        self, flat: torch.Tensor, columns: ColumnMap, dtype: torch.dtype, ready: Event
    ) -> torch.Tensor:
        """Bring the map's elements to the host as `dtype`, beside whatever follows `ready`."""
        arrival = self._buffer(columns.length, dtype, on_host=True)
        with self._accelerator.stream(self._stream):
            self._stream.wait_event(ready)
            packed = self.pick(flat, columns)
            if dtype != packed.dtype:
                packed = self._buffer(columns.length, dtype, on_host=False).copy_(packed)
            host_copies().to_host(arrival, packed).synchronize()
        return arrival

    def deliver(self, packed: torch.Tensor, flat: torch.Tensor, columns: ColumnMap) -> Event:
        """Write the map's elements on the device. `packed` must not change before the event."""
        arrival = self._buffer(columns.length, packed.dtype, on_host=False)
        uploaded = host_copies().to_device(arrival, packed)
        uploaded.wait()
        scatter(arrival, flat, columns)
        return uploaded

    def tensors(self) -> list[tuple[Tier, torch.Tensor]]:
        """The buffers, for a memory report."""
        buffers = list(self._buffers.items())
        return [(Tier.HOST if on_host else Tier.DEVICE, each) for (on_host, _), each in buffers]

    def release(self) -> None:
        """Free the buffers, until they are needed again."""
        self._buffers.clear()

    def _buffer(self, length: int, dtype: torch.dtype, on_host: bool) -> torch.Tensor:
        buffer = self._buffers.get((on_host, dtype))
        if buffer is None or len(buffer) < length:
            if on_host:
                buffer = self._accelerator.empty_host(length, dtype, self._pinned)
            else:
                buffer = torch.empty(length, dtype=dtype, device=self._accelerator.device())
            self._buffers[on_host, dtype] = buffer
        return buffer[:length]


def gather(packed: torch.Tensor, flat: torch.Tensor, columns: ColumnMap) -> None:
    """Copy the map's elements out of `flat`, on whichever side both buffers are."""
    ops_for(flat.device).columns.gather(packed, flat, columns)


def scatter(packed: torch.Tensor, flat: torch.Tensor, columns: ColumnMap) -> None:
    """Copy them back."""
    ops_for(flat.device).columns.scatter(packed, flat, columns)
