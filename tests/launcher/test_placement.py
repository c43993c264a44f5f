"""From flags, hostfiles and devices to each rank's command and environment."""

import socket
import sys
from pathlib import Path

import pytest

from zerocore.accelerator import choice
from zerocore.accelerator.cuda import CudaAccelerator
from zerocore.cli.main import SUBCOMMANDS
from zerocore.errors import ConfigError, UnsupportedError
from zerocore.launcher.exports import collect_exports
from zerocore.launcher.job import Job
from zerocore.launcher.machine import Machine
from zerocore.launcher.node import host_store
from zerocore.launcher.options import parse_options
from zerocore.launcher.placement import plan_job
from zerocore.launcher.ranks import plan_rank

EIGHT_CORES = Machine([], [], list(range(8)), 8)


@pytest.fixture(autouse=True)
def files(workspace):
    Path("train.py").touch()
    Path("hosts").write_bytes(
        b"\xef\xbb\xbf# racks\r\na slots=2\r\n\r\nb\tslots=3 # new\r\nc slots=2"
    )


@pytest.fixture
def gpus(monkeypatch):
    """Stands in for the driver, which only counts the visible devices."""

    def make_visible(names):
        monkeypatch.setattr(choice, "_current", CudaAccelerator())
        count = 4 if names is None else len(names.split(","))
        monkeypatch.setattr(CudaAccelerator, "device_count", lambda self: count)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if names is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", names)

    return make_visible


def job_for(flags):
    return plan_job(parse_options([*flags.split(), "train.py"], SUBCOMMANDS), {})


@pytest.mark.parametrize(
    ("visible", "flags", "chosen"),
    [
        (None, "", "0,1,2,3"),
        (None, "--exclude localhost:1", "0,2,3"),
        ("0,2", "", "0,2"),
        ("0,2", "--num_gpus 1", "0"),
        ("3,0", "--num_gpus=1", "3"),
        ("0,2", "--include localhost:2", "2"),
        ("GPU-aa,GPU-bb", "--num_gpus 1", "GPU-aa"),
        ("GPU-aa,GPU-bb", "--include localhost:1", "GPU-bb"),
        ("4,5,6", "-H hosts --include b:0,2", "4,6"),
    ],
)
def test_devices_are_chosen_among_the_visible(gpus, visible, flags, chosen):
    gpus(visible)
    job = job_for(flags)
    assert job.world_size == len(chosen.split(","))
    assert plan_rank(job, 0, 0, Machine.detect(), {}).environment["CUDA_VISIBLE_DEVICES"] == chosen


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_gpus 3", "localhost has only 2"),
        ("--include localhost:1", "whose slots are 0,2"),
        ("-H hosts --include b", "sees only 2 device"),
    ],
)
def test_a_device_that_is_not_visible_is_refused(gpus, flags, message):
    gpus("0,2")
    with pytest.raises(ConfigError, match=message):
        plan_rank(job_for(flags), 0, 0, Machine.detect(), {})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"a": [0, 1], "b": [0, 1, 2], "c": [0, 1]}),
        ("--num_nodes 2 --num_gpus 1", {"a": [0], "b": [0]}),
        ("--num_nodes -1 --num_gpus 2", {"a": [0, 1], "b": [0, 1], "c": [0, 1]}),
        ("--include c@b:0,2", {"b": [0, 2], "c": [0, 1]}),
        ("--exclude a@b:1@c:0,1", {"b": [0, 2]}),
    ],
)
def test_slots_are_selected_in_hostfile_order(flags, expected):
    job = job_for(f"--hostfile hosts {flags}")
    assert [(node.host, node.slots) for node in job.nodes] == list(expected.items())
    assert Job.from_json(job.to_json()) == job


@pytest.mark.parametrize(
    ("flags", "ranks"), [("", 1), ("--num_gpus 9", 9), ("--include localhost:0,11", 2)]
)
def test_the_cpu_takes_as_many_ranks_as_are_asked_for(flags, ranks):
    assert job_for(flags).world_size == ranks


def test_ranks_are_numbered_across_uneven_nodes():
    job = job_for("-H hosts --master_addr a")
    names = ("RANK", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "OMP_NUM_THREADS")

    def numbers(node_rank, local_rank, inherited):
        environment = plan_rank(job, node_rank, local_rank, EIGHT_CORES, inherited).environment
        assert (environment["WORLD_SIZE"], environment["MASTER_PORT"]) == ("7", "29500")
        return [int(environment[name]) for name in names]

    assert numbers(1, 2, {"RANK": "9"}) == [4, 2, 3, 0, 1, 2]
    assert numbers(2, 1, {}) == [6, 1, 2, 2, 3, 4]
    assert numbers(0, 0, {"OMP_NUM_THREADS": "5"}) == [0, 0, 2, 0, 3, 5]


def test_only_cpu_ranks_get_allocator_settings_and_yours_win():
    def tunables(machine, inherited):
        plan = plan_rank(job_for("--num_gpus 1"), 0, 0, machine, inherited)
        return plan.environment.get("GLIBC_TUNABLES")

    assert "tcache_count=0" in tunables(EIGHT_CORES, {})
    assert tunables(EIGHT_CORES, {"GLIBC_TUNABLES": ""}) == ""
    assert tunables(Machine(["CUDA_VISIBLE_DEVICES"], ["0"], [0], 1), {}) is None


def test_bound_ranks_get_equal_and_separate_cores():
    def cores(flags):
        job = job_for(flags)
        return [plan_rank(job, 0, i, EIGHT_CORES, {}).cores for i in range(job.world_size)]

    assert cores("--num_gpus 3 --bind_cores_to_rank") == [[0, 1], [2, 3], [4, 5]]
    assert cores("--num_gpus 2 --bind_core_list 1-2,6-7") == [[1, 2], [6, 7]]
    with pytest.raises(ConfigError, match="9 ranks to 8 core"):
        cores("--num_gpus 9 --bind_cores_to_rank")
    with pytest.raises(ConfigError, match="names core 8"):
        cores("--bind_core_list 7-8")


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ("", [sys.executable, "-u", "train.py", "--local_rank=0"]),
        ("--module --", [sys.executable, "-u", "-m", "train.py", "--local_rank=0"]),
        ("--no_python --no_local_rank", ["train.py"]),
    ],
)
def test_the_command_line(flags, command):
    assert plan_rank(job_for(flags), 0, 0, EIGHT_CORES, {}).command == command


@pytest.mark.parametrize(
    ("hostfile", "flags", "message"),
    [
        (None, "", "Cannot read hosts: No such file"),
        (b"# none\n", "", "lists no hosts"),
        (b"a slots=1\nb\n", "", "hosts:2: expected `HOST slots=N`"),
        (b"a slots=0", "", "N from 1"),
        (b"-v slots=1", "", "expected `HOST slots=N`"),
        (b"a slots=1\na slots=2", "", "hosts:2: a is listed twice"),
        (b"\xff\xfe", "", "UTF-8"),
        (b"a slots=1", "--include b", "the hosts are: a"),
        (b"a slots=1", "--include a:x", "slot 'x' of a"),
        (b"a slots=1", "--exclude a", "leaves no slot"),
        (b"a slots=1", "--num_nodes 2", "--num_nodes is 2"),
        (b"a slots=1", "--no_ssh --node_rank 1", "has 1 node"),
    ],
)
def test_bad_resources_are_explained(hostfile, flags, message):
    Path("hosts").unlink() if hostfile is None else Path("hosts").write_bytes(hostfile)
    with pytest.raises(ConfigError, match=message):
        job_for(f"-H hosts {flags}")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num_gpus 0", "a whole number from 1"),
        ("--master_port 70000", "a port up to 65535"),
        ("--grace_period nan", "positive number"),
        ("--bind_core_list 3-1", "such as 0-7"),
        ("--bind_core_list 1,0-2", "a core twice"),
        ("-i a -e b", "not both"),
        ("-i a --num_gpus 1", "drop --num_nodes and --num_gpus"),
        ("--no_ssh", "needs --node_rank"),
        ("--node_rank 1", "needs --no_ssh"),
        ("--module --no_python", "not allowed with"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        job_for(flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--launcher mvapich", "--autotuning run", "--elastic_training"])
def test_what_is_out_of_scope_is_refused_by_name(flags):
    with pytest.raises(UnsupportedError, match=flags.split()[0]):
        job_for(flags)


def test_a_port_in_use_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with pytest.raises(ConfigError, match=f"port {port} .* already in use.* --master_port"):
            host_store(job_for(f"--master_port {port}"))


def test_a_missing_script_is_named_once():
    Path("train.py").unlink()
    with pytest.raises(ConfigError, match=r"no script 'train\.py'"):
        job_for("--num_gpus 8")


def test_exports_come_from_prefixes_then_home_then_here(monkeypatch):
    Path(".deepspeed_env").write_text('NCCL_DEBUG=WARN\nA=home\nexport B="x=1 y"\n')
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path(".deepspeed_env").write_text("A=here\nEMPTY=\n")
    for name in ("NCCL_DEBUG", "UCX_TLS", "GLOO_SOCKET_IFNAME", "UNRELATED"):
        monkeypatch.setenv(name, "shell")
    exports = collect_exports()
    expected = {"NCCL_DEBUG": "WARN", "UCX_TLS": "shell", "A": "here", "B": "x=1 y", "EMPTY": ""}
    assert exports.items() >= expected.items() and "UNRELATED" not in exports
    assert exports["GLOO_SOCKET_IFNAME"] == "shell"

    monkeypatch.setenv("DS_ENV_FILE", "other")
    with pytest.raises(ConfigError, match="DS_ENV_FILE names other"):
        collect_exports()
    Path("other").write_text("A=1\nsecret")
    with pytest.raises(ConfigError, match=r"other:2: expected NAME=VALUE\.$"):
        collect_exports()
