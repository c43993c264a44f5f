"""Jobs on hosts, made of namespaces, whose own names resolve to 127.0.1.1 as Debian's do."""

import os
import socket
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import zerocore
from benchmarks.links.namespaces import Network, NoNamespacesError
from tests.launcher.forked import run_forked
from tests.launcher.running import published
from zerocore.cli.main import main
from zerocore.comm.interface import address_towards, gloo_settings
from zerocore.comm.world import new_bare_gloo_group, new_private_group

NAMES = ("node-a", "node-b")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    """eth0 joins them. docker0 and ib0 lead nowhere, and there is no default route."""
    try:
        network = Network(2)
    except NoNamespacesError as error:
        pytest.skip(str(error))
    with closing(network):
        for index, host in enumerate(network.hosts):
            table = tmp_path_factory.mktemp("etc") / "hosts"
            table.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {NAMES[index]}\n172.17.0.1 container\n"
                f"{network.hosts[1 - index].address} {NAMES[1 - index]}\n"
            )
            host.run(
                f"hostname {NAMES[index]}; mount --bind {table} /etc/hosts;"
                "ip link add name docker0 type veth peer name ib0;"
                "ip address add 172.17.0.1/16 dev docker0; ip link set docker0 up;"
                "ip address add 10.1.0.1/24 dev ib0; ip link set ib0 up"
            )
        yield network.hosts


@pytest.fixture(autouse=True)
def no_settings(workspace):
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.pop("NCCL_SOCKET_IFNAME", None)


def add_up_ranks(rank, size, port, script_joins=False):
    """With the variables that torchrun sets."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
    os.environ.update(MASTER_ADDR="node-a", MASTER_PORT=str(port))
    if script_joins:
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        # Like NCCL's, this group opens no connection of gloo's.
        store, *_ = next(dist.rendezvous("env://"))
        dist.init_process_group("fake", store=store, rank=rank, world_size=size)
    zerocore.init_distributed(timeout=30)
    everyone, total = tuple(range(size)), torch.tensor(rank)
    dist.all_reduce(total, group=new_private_group(everyone, "gloo"))
    store = dist.PrefixStore("bare", dist.group.WORLD.get_group_store())
    new_bare_gloo_group(store, everyone).allreduce([total]).wait()
    return total.item(), os.environ.get("GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize("script_joins", [False, True])
def test_ranks_find_the_interface_that_joins_them(hosts, script_joins):
    places, port = [hosts[0], hosts[0], hosts[1]], 29600 + script_joins
    jobs = [(host, add_up_ranks, rank, 3, port, script_joins) for rank, host in enumerate(places)]
    assert run_forked(*jobs) == [(9, "eth0")] * 3


def test_a_job_on_one_host_stays_on_loopback(hosts):
    jobs = [(hosts[0], add_up_ranks, rank, 2, 29602) for rank in range(2)]
    assert run_forked(*jobs) == [(2, None)] * 2


def launch_node(node_rank, name):
    return main(["--hostfile", "hosts", "--no_ssh", "--node_rank", str(node_rank), name])


def test_under_the_launcher_a_script_may_make_gloo_groups_itself(hosts, script):
    Path("hosts").write_text("node-a slots=1\nnode-b slots=1")
    name = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor(rank + 1)
        dist.all_reduce(total)
        dist.destroy_process_group()
        publish(f"total{rank}", total.item())
    """)
    assert run_forked(*[(host, launch_node, i, name) for i, host in enumerate(hosts)]) == [0, 0]
    assert published("total0") == published("total1") == 3


def choose(cases):
    chosen = []
    for host_name, variables in cases:
        socket.gethostname = lambda host_name=host_name: host_name
        chosen.append(gloo_settings(address_towards("node-a"), variables).get("GLOO_SOCKET_IFNAME"))
    return chosen


def test_the_users_settings_come_first(hosts):
    nccl = "NCCL_SOCKET_IFNAME"
    cases = [
        ("node-b", {}, "eth0"),
        ("node-b", {"GLOO_SOCKET_IFNAME": "docker0", nccl: "ib"}, None),
        ("node-b", {nccl: "ib"}, "ib0"),
        ("node-b", {nccl: "=ib"}, "eth0"),
        ("node-b", {nccl: "=eth1,ib0"}, "ib0"),
        ("node-b", {nccl: "^lo,docker"}, "eth0"),
        ("node-b", {nccl: "^=eth0,docker0"}, "ib0"),
        ("container", {}, None),
        ("container", {nccl: "^docker"}, "eth0"),
    ]
    [chosen] = run_forked((hosts[1], choose, [case[:2] for case in cases]))
    assert chosen == [case[2] for case in cases]
