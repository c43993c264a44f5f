"""The whole command, on one node."""

import os
import signal
from pathlib import Path

import psutil

from tests.launcher.running import AWKWARD, START_FAMILY, is_alive, published, wait_until


def test_ranks_get_their_arguments_and_environment(script, launches, without_torch):
    Path(".deepspeed_env").write_text("# comment\nFROM_FILE='a $b'\n")
    name = script("publish(f'seen{rank}', [sys.argv, dict(os.environ)])")
    launch = launches.start("--num_gpus", 3, name, *AWKWARD)
    assert launch.wait() == 0, launch.output

    for rank in range(3):
        argv, environment = published(f"seen{rank}")
        assert argv == [name, f"--local_rank={rank}", *AWKWARD]
        expected = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 3, "LOCAL_SIZE": 3}
        expected |= {"CROSS_RANK": 0, "CROSS_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
        assert {k: environment[k] for k in expected} == {k: str(v) for k, v in expected.items()}
        assert environment["FROM_FILE"] == "a $b"
        assert environment["OMP_NUM_THREADS"] == "2"


def test_a_finished_job_exits_cleanly_though_gloo_is_starved(script, launches):
    name = script("""
        import psutil, torch, zerocore
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        config = {"train_batch_size": 3, "optimizer": {"type": "Adam"}}
        config |= {"same_host_transport": False, "zero_optimization": {"stage": 2}}
        engine, *_ = zerocore.initialize(model=torch.nn.Linear(8, 8), config=config)
        for thread in psutil.Process().threads():
            if psutil.Process(thread.id).name().startswith("pt_gloo"):
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
                publish(f"starved{rank}", True)
        engine.backward(engine(torch.ones(8)).sum())
        engine.step()
    """)
    launch = launches.start("--num_gpus", 3, name)
    assert launch.wait() == 0, launch.output
    assert published("starved0")


def test_the_culprit_is_named_though_its_peer_exits_first(script, launches):
    name = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.tensor([rank + 1.0])
        dist.all_reduce(total)
        if rank == 0:
            publish("peer", os.getpid())
            dist.all_reduce(total)
        await_file("peer")
        try:
            raise ValueError(f"bad batch after a sum of {total.item()}")
        finally:
            dist.destroy_process_group()
            import psutil
            while psutil.pid_exists(json.loads(Path("peer").read_text())):
                time.sleep(0.01)
    """)
    launch = launches.start("--num_gpus", 2, name)
    assert launch.wait() == 1
    assert "[rank0]: RuntimeError" in launch.output
    assert launch.last_line == (
        "First failure: rank 1 on localhost, with exit code 1: "
        "ValueError: bad batch after a sum of 3.0"
    )


def test_two_jobs_at_once_have_ports_of_their_own_and_leave_nothing(script, launches):
    name = script(f"""
        rank = int(sys.argv[-1])
        publish(f"port{{rank}}", int(os.environ["MASTER_PORT"]))
        {START_FAMILY}
        time.sleep(600)
    """)
    killed, terminated = launches.start(name, 0), launches.start("--save_pid", name, 1)
    families = launches.families([0, 1])
    assert published("port0") != published("port1")
    [supervisor] = killed.process.children()
    listening = [c.laddr for c in supervisor.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", published("port0"))]
    pid_file = Path(f"/tmp/{terminated.process.pid}.deepspeed")

    killed.process.kill()
    os.kill(int(pid_file.read_text()), signal.SIGTERM)
    assert terminated.wait() == 128 + signal.SIGTERM
    assert not any(map(is_alive, families[3:]))
    assert not pid_file.exists()
    wait_until(lambda: not any(map(is_alive, [supervisor, *families])))


def test_a_module_with_bound_cores_and_log_files(script, launches, without_torch):
    cores = sorted(os.sched_getaffinity(0))[:2]
    script("""
        print(sys.argv[1:], sorted(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"])
        print("warning of", rank, file=sys.stderr)
    """)
    launch = launches.start(
        *("--num_gpus", len(cores), "--module", "--no_local_rank", "--quiet"),
        *("--bind_cores_to_rank", "--bind_core_list", ",".join(map(str, cores))),
        *("--enable_each_rank_log", "logs", "train", "x"),
    )
    assert (launch.wait(), launch.output) == (0, "")
    for rank, core in enumerate(cores):
        [log] = Path("logs").glob(f"*_rank{rank}.log")
        assert log.read_text() == f"['x'] [{core}] 1\nwarning of {rank}\n"
