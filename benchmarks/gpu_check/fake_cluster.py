"""Making this process rank 0 of a job whose other ranks do not exist, and act just as it does."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.gpu_check.layouts import Place, communicate_like_gpus
from zerocore import get_accelerator
from zerocore.comm import collectives, communicators
from zerocore.comm.channel import Channel
from zerocore.comm.world import new_private_group


def join_as_first_of(size: int, place: Place | None = None) -> None:
    """It cannot be undone, so the process is good for nothing else."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401  It adds the backend.

    get_accelerator().set_device(0)
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=size)
    communicate_like_gpus()
    _echo_messages()
    _fill_outputs()


def _echo_messages() -> None:
    def echo(channel: Channel, data: bytes, timeout: float) -> np.ndarray:
        return np.tile(np.frombuffer(data, np.uint8), (len(channel.ranks), 1))

    _replace(Channel, "_all_gather", echo)
    _replace(communicators, "new_private_group", lambda ranks, _: new_private_group(ranks, "fake"))


def _fill_outputs() -> None:
    """Have each collective write its output with one copy or two, for zerocore and FSDP2 alike.

    In torch 2.11 the fake reduce-scatter writes nothing, so steps would be skipped as overflows.
    The fake all-gather launches a copy for each rank, which would be most of a step at 256.
    """
    accelerator = get_accelerator()
    stream = accelerator.Stream()

    def launch(write: Callable[[], Any], async_op: bool) -> Any:
        """As with NCCL, an asynchronous call runs on a stream of its own."""
        if not async_op:
            write()
            return None
        stream.wait_stream(accelerator.current_stream())
        with accelerator.stream(stream):
            write()
        return stream.record_event()

    def all_gather(
        output: torch.Tensor, shard: torch.Tensor, group: Any, async_op: bool = False
    ) -> Any:
        rows, own = _as_words(output.view(group.size(), -1), shard.view(-1))
        # In two parts, since `own` may be the first row.
        return launch(lambda: (rows[0].copy_(own), rows[1:].copy_(own)), async_op)

    def reduce_scatter(
        output: torch.Tensor,
        input: torch.Tensor,
        group: Any,
        async_op: bool = False,
        op: Any = None,
    ) -> Any:
        return launch(lambda: output.copy_(input[: len(output)]), async_op)

    for module in (collectives, dist):  # torch 2.13 renamed both.
        for name in {"all_gather_single", "all_gather_into_tensor"} & vars(module).keys():
            _replace(module, name, all_gather)
        for name in {"reduce_scatter_single", "reduce_scatter_tensor"} & vars(module).keys():
            _replace(module, name, reduce_scatter)


def _as_words(rows: torch.Tensor, own: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A GPU repeats bytes, which zerocore sends, more slowly than FSDP2's 16-bit numbers."""
    # `.data`, since a backend's writes do not count as in-place changes.
    word = torch.int16 if own.nbytes % 8 else torch.int64
    return rows.data.view(word), own.data.view(word)


def _replace(owner: Any, name: str, value: Any) -> None:
    mock.patch.object(owner, name, value).start()  # It raises if the name has gone.
