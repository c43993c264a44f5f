"""Summing 16-bit gradients across hosts in fp32. gloo carries what NCCL would."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.parity import on_hosts, subgroup
from zerocore.comm.communicators import get_communicators
from zerocore.comm.two_level import TwoLevelCollectives, find_levels

LENGTH = 64
# By number of hosts: the ranks of each host, and those at each position.
LEVELS = {2: ([[0, 1], [2, 3]], [[0, 2], [1, 3]]), 4: ([[0], [1], [2], [3]], [[0, 1, 2, 3]])}


def gradient_of(rank):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(4 * LENGTH, generator=generator, device="cpu").bfloat16()


@pytest.mark.parametrize("hosts", LEVELS)
def test_only_the_sum_of_a_host_is_rounded(ranks, hosts):
    def check():
        order, rank = get_communicators().world, dist.get_rank()
        with on_hosts(hosts):
            levels = find_levels(order)
        own = [next(tuple(r) for r in level if rank in r) for level in LEVELS[hosts]]
        assert list(levels) == own
        groups = {order.ranks: dist.group.WORLD}
        groups |= dict(zip(own, map(subgroup, LEVELS[hosts]), strict=True))
        collectives = TwoLevelCollectives(order, groups, groups, levels)

        shards = [range(index * LENGTH, (index + 1) * LENGTH) for index in range(4)]
        buffer = collectives.gradient_buffer([range(4 * LENGTH)], shards, torch.bfloat16)
        buffer.pack({0: gradient_of(rank).to(collectives.device)}, 1.0)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as across:
            (total,) = collectives.reduce_scatter(buffer, True, {}).wait()

        by_host = [sum(map(gradient_of, host)).double() for host in LEVELS[hosts][0]]
        expected = sum(by_host)[rank * LENGTH :][:LENGTH].float()
        assert not torch.equal(expected, expected.bfloat16().float())
        torch.testing.assert_close(total.cpu(), expected, rtol=1e-6, atol=0)
        assert across.call_args.args[1].nbytes * (4 // hosts) == gradient_of(rank).nbytes

    ranks(4).run(check)


@pytest.mark.parametrize("hosts", ["aaaa", "aaab", "abab", "aabc"])
def test_one_host_or_uneven_ones_have_no_levels(ranks, hosts):
    def check():
        with mock.patch.dict(os.environ, NCCL_HOSTID=hosts[dist.get_rank()]):
            return find_levels(get_communicators().world)

    assert ranks(4).run(check) == [None] * 4
