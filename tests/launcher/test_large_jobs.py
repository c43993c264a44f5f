"""What a job of many ranks needs in order to start: few sockets, room for them, and no split."""

import os
import resource
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import zerocore
from tests.launcher.forked import run_forked
from tests.launcher.running import free_port
from zerocore.comm import gloo_setup
from zerocore.comm.world import new_private_group
from zerocore.errors import ConfigError
from zerocore.launcher.job import Node
from zerocore.launcher.node import host_store


def on_ranks(size, function):
    port = free_port()

    def join(rank):
        zerocore.init_distributed(
            init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size, timeout=30
        )
        result = function(rank, size)
        dist.barrier()
        return result

    return run_forked(*[(None, join, rank) for rank in range(size)])


def count_connections(rank, size):
    def connections():
        dist.barrier()
        count = sum(each.status == "ESTABLISHED" for each in psutil.Process().net_connections())
        dist.barrier()
        return count

    gloo_setup.LAZY_FROM = size
    before = connections()
    group = new_private_group(range(size), "gloo")
    for_messages = connections() - before
    received = torch.empty(size, dtype=torch.int64)
    dist.all_to_all_single(received, torch.full((size,), rank), group=group)
    assert received.tolist() == list(range(size)) and "TORCH_GLOO_LAZY_INIT" not in os.environ
    return for_messages, connections() - before


def test_a_large_group_connects_only_the_ranks_that_talk():
    # Of 6 ranks, none is 1, 2 or 4 away from the one opposite.
    assert on_ranks(6, count_connections) == [(4, 5)] * 6


def count_splits(rank, size):
    """torch's own `new_group`, with a stand-in for the communicator that NCCL would split."""
    world, device = dist.group.WORLD, torch.device("cuda", 0)
    world.bound_device_id = device
    with mock.patch.object(dist.distributed_c10d, "_get_split_source") as source:
        split = source.return_value.perform_nocolor_split
        new_private_group([0], "gloo")
        ours = split.call_count
        assert world.bound_device_id == device
        dist.new_group([0], backend="gloo")
    world.bound_device_id = None
    return ours, split.call_count


def test_ranks_outside_a_gloo_group_do_not_split_a_bound_communicator():
    assert on_ranks(2, count_splits) == [(0, 0), (0, 1)]


def serve_store(ranks, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, hard))
    nodes = [Node("localhost", list(range(ranks)))]
    job = mock.Mock(nodes=nodes, world_size=ranks, master_addr="127.0.0.1", master_port=0)
    with mock.patch("dataclasses.replace"):
        host_store(job)
    return len([os.open(os.devnull, os.O_RDONLY) for _ in range(ranks)])


def test_the_launcher_makes_room_for_the_stores_sockets():
    assert run_forked((None, serve_store, 500, 1024)) == [500]


def join_as_first_of(size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    address = f"tcp://127.0.0.1:{free_port()}"
    zerocore.init_distributed(init_method=address, rank=0, world_size=size, timeout=1)


def test_a_hard_limit_that_is_too_low_is_explained():
    with pytest.raises(ConfigError, match=r"600 ranks needs 1\d+ open files.* is 1024\. Raise it"):
        run_forked((None, join_as_first_of, 600))
