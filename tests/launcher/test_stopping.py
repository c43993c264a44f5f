"""A job that is told to stop lets its saves finish."""

import signal
import time
from pathlib import Path

import pytest

from tests.launcher.running import published, wait_until

WAITING = "Waiting for a save"
GRACE = 0.2
# A save that lasts until the test ends it.
SAVE = """
        from zerocore.checkpoint.under_way import saving

        @saving()
        def save(*_):
            publish(f"saving{rank}")
            await_file("finish")
            publish(f"saved{rank}")
"""


def outlast_the_grace_period(launch):
    wait_until(lambda: WAITING in launch.output)
    time.sleep(3 * GRACE)
    Path("finish").touch()


def test_a_background_save_is_published_before_the_ranks_get_the_signal(script, launches):
    name = script("""
        import torch, zerocore
        from zerocore.checkpoint import commit

        def slow_disk(*arguments, write=commit.write_slices):
            publish(f"saving{rank}")
            await_file("finish")
            return write(*arguments)

        commit.write_slices = slow_disk
        config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}}
        engine, *_ = zerocore.initialize(model=torch.nn.Linear(4, 4), config=config)
        engine.save_checkpoint("saved", async_save=True)
        await_file("never")
    """)
    launch = launches.start("--num_gpus", 2, "--grace_period", GRACE, name)
    published("saving0"), published("saving1")
    launch.process.terminate()
    outlast_the_grace_period(launch)
    assert launch.wait() == 128 + signal.SIGTERM
    assert Path("saved/latest").read_text().strip() == "global_step0"


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize("over_ssh", [False, True])
def test_a_handlers_save_may_outlast_the_grace_period(script, launches, request, over_ssh):
    name = script(f"""
        {SAVE}
        signal.signal(signal.SIGTERM, save)
        publish(f"ready{{rank}}")
        await_file("never")
    """)
    flags = ["--num_gpus", 2]
    if over_ssh:
        flags = [*request.getfixturevalue("sshd"), *request.getfixturevalue("two_nodes")]
    launch = launches.start(*flags, "--grace_period", 1, name)
    published("ready0"), published("ready1")
    launch.process.terminate()
    outlast_the_grace_period(launch)
    assert launch.wait() == 128 + signal.SIGTERM
    assert Path("saved0").exists() and Path("saved1").exists()


@pytest.mark.usefixtures("without_torch")
def test_a_signal_to_both_of_the_launchers_processes_counts_once(script, launches):
    launch = launches.start(script(f"{SAVE}\n        save()"))
    published("saving0")
    for process in (*launch.process.children(), launch.process):
        process.terminate()
    outlast_the_grace_period(launch)
    assert launch.wait() == 128 + signal.SIGTERM
    assert Path("saved0").exists()


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize("ending", ["a second signal", "the timeout", "a failure"])
def test_a_save_that_cannot_finish_does_not_hold_the_job(script, launches, ending):
    name = script(f"""
        {SAVE}
        if rank == 0:
            save()
        await_file("fail")
        sys.exit(3)
    """)
    flags = ["--save_timeout", 0.3] if ending == "the timeout" else []
    launch = launches.start("--num_gpus", 2, *flags, name)
    published("saving0")
    if ending == "a failure":
        Path("fail").touch()
    else:
        launch.process.terminate()
    if ending == "a second signal":
        wait_until(lambda: WAITING in launch.output)
        time.sleep(0.5)
        launch.process.terminate()
    assert launch.wait() == (3 if ending == "a failure" else 128 + signal.SIGTERM)
    assert not Path("saved0").exists()
