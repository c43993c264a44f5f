"""Ranks that a script has joined itself, with the store in rank 0's process."""

import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

START = """
import datetime, os, signal, time
import torch, torch.distributed as dist
import zerocore
from zerocore.comm import stalls

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=TIMEOUT))
model, rank = torch.nn.Linear(4, 4), dist.get_rank()
settings = {"train_batch_size": 2, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
engine, *_ = zerocore.initialize(model=model, config=settings)
"""


@pytest.fixture
def start(tmp_path):
    processes = []

    def run(script, timeout=600):
        path = tmp_path / "train.py"
        path.write_text(START.replace("TIMEOUT", str(timeout)) + textwrap.dedent(script))
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        job |= {"WORLD_SIZE": "2", "ZEROCORE_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
        for rank in "01":
            options = {"env": os.environ | job | {"RANK": rank}, "stderr": subprocess.PIPE}
            processes.append(subprocess.Popen([sys.executable, path], text=True, **options))
        return processes

    yield run
    for process in processes:
        process.kill()
        process.stderr.close()
        process.wait()


def test_the_timeout_of_init_process_group_holds(start):
    first, _ = start("time.sleep(600 * rank); engine.step()", timeout=20)
    assert "did not join within 20 s" in first.communicate()[1]


def test_the_rank_that_holds_the_store_is_named_when_it_is_stopped(start):
    script = """
        stalls.STALL_SECONDS = 2.0
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        engine.step()
    """
    first, second = start(script)
    line = next(line for line in second.stderr if "has waited" in line)
    assert "waiting in step, at" in line and "train.py:15" in line and "rank 0" in line
    first.send_signal(signal.SIGCONT)
    assert (first.wait(), second.wait()) == (0, 0)


def test_a_rank_that_outlives_the_store_prints_nothing(start):
    first, second = start("time.sleep(5 * rank)")
    assert (second.communicate()[1], second.returncode, first.wait()) == ("", 0, 0)


def test_deepspeeds_variable_sets_the_timeout():
    script = (
        "import os, pytest, zerocore; from zerocore.comm.world import get_timeout\n"
        "with pytest.raises(ValueError, match='number of minutes'): zerocore.init_distributed()\n"
        "os.environ['DEEPSPEED_TIMEOUT'] = '7'; zerocore.init_distributed(); print(get_timeout())"
    )
    settings = {
        "DEEPSPEED_TIMEOUT": "1h",
        "ZEROCORE_ACCELERATOR": "cpu",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    assert output.split() == [b"0:07:00"]
