"""Each kind of mistake is found, and the same code with the mistake mended is not."""

import re

import pytest
import torch
import torch.distributed as dist

from tests.streams import races
from tests.streams.accelerator import DEVICE, Executor
from tests.streams.recorder import recording
from zerocore.op_builder import ops_for
from zerocore.torch_internals import all_gather_single


def read_from_another_stream(accelerator, mended):
    side, values = accelerator.Stream(), torch.ones(8, device=DEVICE)
    if mended:
        side.wait_stream(accelerator.current_stream())
    with accelerator.stream(side):
        values.sum().item()


def write_beside_another_stream(accelerator, mended):
    side, values = accelerator.Stream(), torch.empty(8, device=DEVICE)
    with accelerator.stream(side):
        values[:4].zero_()
    ops_for(DEVICE).scale([values[4 if mended else 3 :]], 2.0)


def reuse_freed_memory(accelerator, mended):
    side, values = accelerator.Stream(), torch.empty(8, device=DEVICE)
    with accelerator.stream(side):
        values.zero_()
    if mended:
        accelerator.record_stream(values, side)
    del values
    torch.empty(8, device=DEVICE)


def read_a_download_early(accelerator, mended):
    host = accelerator.empty_host(8, torch.float32, pinned=True)
    host.copy_(torch.ones(8, device=DEVICE), non_blocking=not mended).numpy()


def change_an_upload_early(accelerator, mended):
    host = accelerator.empty_host(8, torch.float32, pinned=not mended).zero_()
    host.to(DEVICE, non_blocking=True)
    host += 1


def change_what_a_thread_reads(accelerator, mended):
    host = torch.ones(8)
    job = Executor(accelerator, 1, "helper").submit(host.sum)
    if mended:
        job.result()
    host += 1


def read_a_collective_early(accelerator, mended):
    values = torch.ones(8, device=DEVICE)
    work = dist.all_reduce(values, async_op=True)
    if mended:
        work.wait()
    values.sum()
    work.wait()


def mix_host_and_device(accelerator, mended):
    torch.ones(8, device=DEVICE) * torch.ones(() if mended else 8)


def reduce_a_host_tensor(accelerator, mended):
    dist.all_reduce(torch.ones(8, device=DEVICE if mended else "cpu"))


def gather_from_the_wrong_place(accelerator, mended):
    whole = torch.ones(2, 4, device=DEVICE)
    all_gather_single(whole.view(-1), whole[dist.get_rank() if mended else 1 - dist.get_rank()])


MISTAKES = {
    read_from_another_stream: "reads memory that ones .* may still write",
    write_beside_another_stream: "scale .* writes memory that zero_ .* may still write",
    reuse_freed_memory: "may get freed memory that zero_",
    read_a_download_early: "numpy .* reads memory that copy",
    change_an_upload_early: "writes memory that copy .* may still read",
    change_what_a_thread_reads: "writes memory that sum .* on the helper thread",
    read_a_collective_early: "reads memory that allreduce_",
    mix_host_and_device: "mul .* has a host tensor",
    reduce_a_host_tensor: "allreduce_ .* has a host tensor",
    gather_from_the_wrong_place: "is in place, but not on this rank's part",
}


@pytest.mark.parametrize("script", MISTAKES)
def test_a_mistake_is_found(cpu_ranks, script):
    def verdict(mended):
        try:
            with recording() as recorder:
                script(recorder.accelerator, mended)
            races.check(recorder.trace)
        except AssertionError as error:
            return str(error)
        return None

    assert cpu_ranks(2).run(verdict, mended=True) == [None, None]
    for message in cpu_ranks(2).run(verdict, mended=False):
        assert re.search(MISTAKES[script], str(message))
