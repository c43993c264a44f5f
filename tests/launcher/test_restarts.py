"""Starting the ranks again: by --max_restarts, and by torchrun on another number of ranks."""

import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.launcher.running import free_port, kill_node, published
from zerocore.compat.alias import SHIM
from zerocore.data import DataLoader

ATTEMPT = 'attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])'
# The ranks meet, so each attempt needs a store without the last one's addresses.
FAILS_ONCE = f"""
    import torch, torch.distributed as dist
    {ATTEMPT}
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor([rank + 1]))
    if attempt == 0:
        rank or await_file("never")
        raise ValueError("bad shard")
    publish(f"done{{rank}}", [attempt, total.item()])
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("how", ["one node", "ssh", "no_ssh", "openmpi"])
def test_the_ranks_start_again_and_the_reason_is_given(script, launches, request, two_nodes, how):
    Path(".deepspeed_env").write_text("GLOO_SOCKET_IFNAME=lo")
    if how == "ssh":
        commands = [[*request.getfixturevalue("sshd"), *two_nodes]]
    elif how == "no_ssh":
        flags = [*two_nodes, "--no_ssh", "--master_addr", "127.0.0.1"]
        commands = [[*flags, "--node_rank", node_rank] for node_rank in range(2)]
    elif how == "openmpi":
        request.getfixturevalue("mpirun")
        Path("hosts").write_text("localhost slots=2")
        commands = [["--launcher", "openmpi", "-H", "hosts"]]
    else:
        commands = [["--num_gpus", 2, "--master_port", free_port()]]
    name = script(FAILS_ONCE)
    for launch in [launches.start(*flags, "--max_restarts", 2, name) for flags in commands]:
        assert launch.wait() == 0, launch.output
        assert "ValueError: bad shard\nStarting the ranks again: restart 1 of 2." in launch.output
    assert published("done0") == published("done1") == [1, 3]


@pytest.mark.usefixtures("without_torch")
def test_the_last_failure_ends_the_job(script, launches):
    launch = launches.start("--max_restarts", 2, script(f"{ATTEMPT}\nsys.exit(10 + attempt)"))
    assert launch.wait() == 12
    assert launch.output.count("Starting the ranks again") == 2
    assert launch.last_line.endswith("rank 0 on localhost, with exit code 12.")


@pytest.mark.usefixtures("without_torch")
def test_a_node_that_was_lost_is_started_again_over_ssh(script, launches, sshd, two_nodes):
    name = script(f"""
        {ATTEMPT}
        publish(f"done{{rank}}" if attempt else f"family{{rank}}", [os.getppid()])
        attempt or await_file("never")
    """)
    launch = launches.start(*sshd, *two_nodes, "--max_restarts", 1, "--grace_period", 1, name)
    kill_node(supervisor=launches.families([0, 1])[1])
    assert launch.wait() == 0, launch.output
    assert "the connection to node-b ended" in launch.output and "again in 1 s" in launch.output
    assert Path("done0").exists() and Path("done1").exists()


def test_a_signal_to_one_node_restarts_none(script, launches, two_nodes):
    flags = [*two_nodes, "--no_ssh", "--master_addr", "127.0.0.1", "--max_restarts", 3]
    name = script("publish(f'ready{rank}'); await_file('never')")
    nodes = [launches.start(*flags, "--node_rank", rank, name) for rank in range(2)]
    published("ready0"), published("ready1")
    nodes[1].process.terminate()
    for node in nodes:
        assert node.wait() == 128 + signal.SIGTERM
        assert "again" not in node.output


@pytest.mark.usefixtures("without_torch")
def test_a_signal_while_a_failed_job_stops_prevents_the_restart(script, launches):
    name = script("""
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: publish("stopping"))
            publish("ready")
            await_file("finish")
        await_file("ready")
        sys.exit(3)
    """)
    launch = launches.start("--num_gpus", 2, "--max_restarts", 1, name)
    published("stopping")
    launch.process.children()[0].terminate()
    Path("finish").touch()
    assert launch.wait() == 3 and "again" not in launch.output


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize("status", [0, 7])
def test_deepspeeds_own_script_exits_with_the_jobs_status(script, launches, status):
    ds = f"import sys; sys.path.insert(0, {str(SHIM)!r})\n"
    ds += "from deepspeed.launcher.runner import main\nmain()"
    launch = launches.start(script(f"sys.exit({status})"), launcher=[sys.executable, "-c", ds])
    assert launch.wait() == status, launch.output


ELASTIC = """
    import deepspeed, torch

    model, samples = torch.load("start.pt", weights_only=False)
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
        "zero_optimization": {"stage": 2},
        "same_host_transport": False,
    }
    engine, _, loader, _ = deepspeed.initialize(model=model, config=config, training_data=samples)
    engine.load_checkpoint("saved")
    for batch in loader:
        engine.backward(engine(batch).square().mean())
        engine.step()
        if engine.was_step_applied() and (steps := engine.global_steps) % 2 == 0:
            engine.save_checkpoint("saved")
            publish(f"step{steps}-{rank}", [engine.world_size, model.weight.tolist()])
            assert (steps, rank) != (4, 1), "a failure"
            while steps < 8:  # Until torchrun ends this rank, or a peer has gone.
                torch.distributed.barrier()
                time.sleep(0.1)
"""


def test_torchrun_resumes_as_nodes_come_fail_and_go(script, launches):
    def start_node(is_host):
        return launches.start(
            *("exec", "--", sys.executable, "-m", "torch.distributed.run"),
            *("--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=3", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"),
            f"--rdzv-conf=is_host={is_host},last_call_timeout=3,keep_alive_interval=2",
            name,
        )

    torch.manual_seed(0)
    model, samples = torch.nn.Linear(4, 3), torch.randn(64, 4)
    torch.save((model, samples), "start.pt")
    name, port = script(ELASTIC), free_port()
    host = start_node(is_host=1)
    published("step2-0")
    other = start_node(is_host=0)
    published("step6-0"), published("step6-1")
    other.process.terminate()
    assert host.wait() == 0, host.output

    optimizer, expected = torch.optim.Adam(model.parameters(), 0.1), []
    for batch in DataLoader(samples, 8, rank=0, world_size=1, shuffle=True):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        expected.append(model.weight.detach().clone())
    for steps, size in {2: 1, 4: 2, 6: 2, 8: 1}.items():
        ranks, weight = published(f"step{steps}-0")
        assert ranks == size
        torch.testing.assert_close(torch.tensor(weight), expected[steps - 1])
