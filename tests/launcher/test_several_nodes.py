"""Real jobs of two nodes, all on loopback: over sshd, with --no_ssh, and under mpirun."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.launcher.running import AWKWARD, free_port, is_alive, kill_node, published, wait_until
from zerocore.launcher.failure import Blame, Failure, encode_outcome
from zerocore.launcher.outcome import OutcomeRelay

# Ranks that wait, until the last is told to fail.
WAITING = """
    publish(f"family{rank}", [os.getpid(), os.getppid(), subprocess.Popen(["sleep", "600"]).pid])
    await_file("fail" if rank == 1 else "never")
    raise ValueError("bad shard")
"""


def test_two_nodes_train_and_all_text_arrives_unchanged(script, launches, sshd, two_nodes):
    folder = Path("it's a $folder")
    folder.mkdir()
    Path("venv.sh").write_text("export FROM_VENV=yes")
    Path(".deepspeed_env").write_text("GLOO_SOCKET_IFNAME=lo")
    texts = dict.fromkeys(("NCCL_TEXT", "PYTHONTEXT"), "a 'b' \"c\" $HOME; *\n")
    name = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor([rank + 1.0])
        dist.all_reduce(total)
        dist.destroy_process_group()
        publish(f"seen{rank}", [total.item(), sys.argv[1:], dict(os.environ)])
        os.write(1, f"rank {rank} is done\\n".encode())
    """)
    for file in (name, "hosts"):
        shutil.move(file, folder)
    flags = [*sshd, *two_nodes, "--venv_script", "../venv.sh"]
    launch = launches.start(*flags, name, *AWKWARD, cwd=folder, env=os.environ | texts)
    assert launch.wait() == 0, launch.output

    assert "outcome" not in launch.output
    for rank in range(2):
        total, arguments, environment = published(folder / f"seen{rank}")
        assert (total, arguments) == (3, ["--local_rank=0", *AWKWARD])
        expected = texts | {"FROM_VENV": "yes", "CROSS_RANK": str(rank), "WORLD_SIZE": "2"}
        assert environment.items() >= expected.items() and "SSH_CONNECTION" in environment
        assert f"rank {rank} is done" in launch.output


def test_a_job_that_loses_a_node_resumes_from_its_checkpoint(script, launches, sshd, two_nodes):
    Path(".deepspeed_env").write_text("GLOO_SOCKET_IFNAME=lo")
    name = script("""
        import deepspeed, torch

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
        config = {
            "train_batch_size": 4,
            "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
            "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
            "same_host_transport": False,
        }
        engine, *_ = deepspeed.initialize(model=model, config=config)
        resumed, _ = engine.load_checkpoint("saved")
        losses = []
        for step in range(engine.global_steps, 5):
            torch.manual_seed(2 * step + rank)
            loss = engine(torch.randn(2, 4)).square().mean()
            engine.backward(loss)
            engine.step()
            losses.append(loss.item())
            if step == 1:
                engine.save_checkpoint("saved")
        publish(f"{'resumed' if resumed else 'first'}{rank}", losses)
        if not resumed:
            publish(f"family{rank}", [os.getpid(), os.getppid()])
            await_file("never")
    """)
    launch = launches.start(*sshd, *two_nodes, name)
    processes = launches.families([0, 1])
    kill_node(supervisor=processes[3])
    assert launch.wait() != 0
    assert "the connection to node-b ended" in launch.last_line
    wait_until(lambda: not any(map(is_alive, processes)))

    launch = launches.start(*sshd, *two_nodes, name)
    assert launch.wait() == 0, launch.output
    for rank in range(2):
        assert published(f"resumed{rank}") == published(f"first{rank}")[2:]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("a rank raises", "rank 1 on node-b, with exit code 1: ValueError: bad shard"),
        ("a node is killed", "the connection to node-b ended"),
        ("the launcher is killed", "Starting 2 ranks on 2 nodes"),
    ],
)
@pytest.mark.usefixtures("without_torch")
def test_a_fault_ends_both_nodes(script, launches, sshd, two_nodes, fault, expected):
    launch = launches.start(*sshd, *two_nodes, script(WAITING))
    processes = launches.families([0, 1])
    if fault == "a rank raises":
        Path("fail").touch()
    elif fault == "a node is killed":
        kill_node(supervisor=processes[4])
    else:
        launch.process.kill()
    assert launch.wait() != 0
    wait_until(lambda: not any(map(is_alive, processes)))
    assert expected in launch.last_line


@pytest.mark.usefixtures("without_torch")
def test_a_silent_connection_is_given_up_at_both_ends(script, launches, sshd, two_nodes):
    launch = launches.start(*sshd, *two_nodes, "--connection_timeout", 3, script(WAITING))
    processes = launches.families([0, 1])
    session = next(parent for parent in processes[3].parents() if parent.name().startswith("sshd"))
    session.suspend()
    assert launch.wait() != 0
    assert "the connection to node-b ended" in launch.last_line
    wait_until(lambda: not any(map(is_alive, processes)))


def test_a_host_that_refuses_is_named(script, launches, sshd):
    Path("hosts").write_text("node-a slots=1")
    launch = launches.start(*sshd, "--ssh_port", free_port(), "-H", "hosts", script(""))
    assert launch.wait() == 255
    assert "node-a" in launch.last_line and "Connection refused" in launch.last_line


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("a rank raises", "rank 1 on node-b, with exit code 1: ValueError: bad shard"),
        ("node 0 is killed", "the launcher on node-a closed its connection"),
        ("node 1 is killed", "the launcher on node-b has not answered"),
    ],
)
def test_nodes_without_ssh_end_together(script, launches, two_nodes, fault, expected):
    flags = [*two_nodes, "--no_ssh", "--master_addr", "127.0.0.1"]
    flags += ["--connection_timeout", 3] if fault == "node 1 is killed" else []
    name = script(WAITING)
    nodes = [launches.start(*flags, "--node_rank", rank, name) for rank in range(2)]
    processes = launches.families([0, 1])
    if fault == "a rank raises":
        Path("fail").touch()
    else:
        nodes.pop(int(fault.split()[1])).process.kill()
    for node in nodes:
        assert node.wait() == 1
        assert expected in node.last_line
    wait_until(lambda: not any(map(is_alive, processes)))


def test_openmpi_starts_the_ranks_and_the_failure_comes_last(script, launches, mpirun):
    Path("hosts").write_text("localhost slots=2")
    name = script("""
        publish(f"seen{rank}", [sys.argv[1:], "PMIX_RANK" in os.environ])
        await_file("seen0" if rank else "never")
        raise ValueError("bad shard")
    """)
    launch = launches.start("--launcher", "OpenMPI", "-H", "hosts", name, ":", *AWKWARD)
    assert launch.wait() == 1
    assert launch.last_line.endswith("rank 1 on localhost, with exit code 1: ValueError: bad shard")
    assert published("seen1") == [["--local_rank=1", ":", *AWKWARD], True]


def test_a_script_under_plain_mpirun_finds_its_rank(launches, mpirun):
    code = (
        "import os; from zerocore.comm.environment import discover_rank_environment as discover;"
        "assert discover(); e = os.environ;"
        "open('rank' + e['RANK'], 'w').write(e['WORLD_SIZE'] + e['LOCAL_RANK'] + e['MASTER_ADDR'])"
    )
    launch = launches.start(
        "-n", 2, "--oversubscribe", sys.executable, "-c", code, launcher=["mpirun"]
    )
    assert launch.wait() == 0, launch.output
    assert [Path(f"rank{rank}").read_text() for rank in range(2)] == ["20127.0.0.1", "21127.0.0.1"]


def test_a_dry_run_shows_the_plan_and_starts_nothing(script, launches, two_nodes):
    Path(".deepspeed_env").write_text("HF_TOKEN=secret")
    name = script("publish('started')")
    launch = launches.start(*two_nodes, "--launcher", "slurm", "--dry_run", name, "a b")
    assert launch.wait() == 0
    assert "srun --nodelist=node-a,node-b --nodes=2 --ntasks=2" in launch.output
    assert ("outside a SLURM allocation" in launch.output) == ("SLURM_JOB_ID" not in os.environ)
    assert launch.last_line.startswith("rank 1 on node-b, slot 0: ")
    assert launch.last_line.endswith("train.py --local_rank=0 'a b'")
    assert "HF_TOKEN" in launch.output and "secret" not in launch.output
    assert not Path("started").exists()


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_the_outcome_is_found_however_the_stream_is_cut(size):
    line = encode_outcome(Failure(Blame.OWN, "two\nlines", 3))
    stream = f"50%\x1e\x1ezerocore outcome: {line}\nafter".encode()
    with open("shown", "wb") as shown:
        relay = OutcomeRelay(shown.fileno())
        for start in range(0, len(stream), size):
            relay._receive(stream[start : start + size])
    [outcome] = relay.outcomes
    assert (outcome.summary, outcome.status) == ("two\nlines", 3)
    assert Path("shown").read_bytes() == b"50%\x1eafter"
