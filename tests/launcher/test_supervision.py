"""Failures, signals and terminals, on real processes."""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import termios
import time
from pathlib import Path

import pytest

from tests.launcher.running import LAUNCHER, START_FAMILY, is_alive, published, wait_until

pytestmark = pytest.mark.usefixtures("without_torch")

# For a script: wait until the rank that published "gone" has exited and been collected.
AWAIT_EXIT = """
        def await_exit():
            await_file("gone")
            while subprocess.call(["sh", "-c", "kill -0 $(cat gone) 2>/dev/null"]) == 0:
                time.sleep(0.01)
"""


def test_a_failure_ends_every_rank_and_what_it_started(script, launches):
    name = script(f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        {START_FAMILY}
        await_file("fail" if rank == 1 else "never")
        raise KeyError("input_ids")
    """)
    launch = launches.start("--num_gpus", 2, "--grace_period", 0.2, name)
    families = launches.families([0, 1])
    Path("fail").touch()
    assert launch.wait() == 1
    assert not any(map(is_alive, families))
    assert "Killed rank 0" in launch.output
    assert launch.last_line.endswith("rank 1 on localhost, with exit code 1: KeyError: 'input_ids'")


@pytest.mark.parametrize(
    ("ending", "status", "expected"),
    [
        ("os.kill(os.getpid(), 9)", 137, "killed by SIGKILL. SIGKILL most often means that the"),
        ("os.kill(os.getpid(), signal.SIGUSR1)", 128 + signal.SIGUSR1, "killed by SIGUSR1."),
        ("import atexit; atexit.register(int, 'x'); {}[0]", 1, "with exit code 1: KeyError: 0"),
        ("sys.exit(7)", 7, "with exit code 7."),
        ("sys.stderr.write('5%\\r6%'); 1 / 0", 1, "with exit code 1: ZeroDivisionError: division"),
        ("os.write(2, b'\\xff' * 10**5); assert 0, 'a\\nb'", 1, "with exit code 1: AssertionError"),
    ],
)
def test_the_summary_says_how_the_rank_ended(script, launches, ending, status, expected):
    launch = launches.start("--num_gpus", 2, script(f"rank or time.sleep(600)\n{ending}"))
    assert launch.wait() == status
    assert f"First failure: rank 1 on localhost, {expected}" in launch.last_line


def test_a_syntax_error_is_reported(launches):
    Path("train.py").write_text("def (")
    launch = launches.start("train.py")
    assert launch.wait() == 1
    assert "SyntaxError" in launch.last_line


@pytest.mark.parametrize(
    ("culprit", "peer", "expected"),
    [
        # The peer both raises and exits first, but only because it lost the culprit.
        ("await_exit(); 1 / 0", "raise RankLostError('rank 1 has gone')", "with exit code 1"),
        # The peer's error is its own, but the culprit raised earlier and is slow to exit.
        (
            "atexit.register(lambda: (time.sleep(0.5), publish('go'), await_exit())); 1 / 0",
            "await_file('go'); raise OSError('pipe')",
            "with exit code 1",
        ),
        # The culprit raises and then hangs.
        (
            "atexit.register(lambda: (publish('go'), time.sleep(600))); 1 / 0",
            "await_file('go'); raise RankLostError('timed out')",
            "and did not exit",
        ),
    ],
)
def test_the_cause_is_reported_and_not_its_effect(script, launches, culprit, peer, expected):
    name = script(f"""
        import atexit
        from zerocore.errors import RankLostError
        {AWAIT_EXIT}
        if rank == 0:
            await_file("ready")
            publish("gone", os.getpid())
            {peer}
        publish("ready")
        {culprit}
    """)
    launch = launches.start(
        "--num_gpus", 2, "--grace_period", 0.5 if "not" in expected else 60, name
    )
    assert launch.wait() == 1
    assert f"rank 1 on localhost, {expected}: ZeroDivisionError" in launch.last_line


def test_a_logged_traceback_is_no_failure(script, launches):
    name = script("""
        import traceback
        if rank == 0:
            try:
                raise TimeoutError("will retry")
            except TimeoutError:
                traceback.print_exc()
            publish("logged")
            time.sleep(600)
        await_file("logged")
        raise ValueError("fatal")
    """)
    launch = launches.start("--num_gpus", 2, "--grace_period", 0.5, name)
    assert launch.wait() == 1
    assert launch.last_line.endswith("rank 1 on localhost, with exit code 1: ValueError: fatal")


def test_a_rank_that_left_early_is_pointed_out(script, launches):
    name = script(f"""
        {AWAIT_EXIT}
        if rank == 0:
            await_exit()
            raise RuntimeError("Connection closed by peer")
        publish("gone", os.getpid())
    """)
    launch = launches.start("--num_gpus", 2, name)
    assert launch.wait() == 1
    assert "rank 1 on localhost, which had exited with code 0" in launch.last_line


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_ranks_get_the_signal_and_time_to_save(script, launches, number):
    name = script(f"""
        def save(*_):
            time.sleep(0.2)
            publish(f"saved{{rank}}")
            sys.exit()
        signal.signal({int(number)}, save)
        publish(f"ready{{rank}}")
        await_file("never")
    """)
    launch = launches.start(
        "--num_gpus", 2, name, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    published("ready0"), published("ready1")
    launch.process.send_signal(number)
    assert launch.wait() == 128 + number
    assert Path("saved0").exists() and Path("saved1").exists()
    assert launch.last_line.endswith(f"The job was stopped by {number.name}.")


def test_a_slow_reader_gets_all_the_output(script, launches):
    name = script("sys.stderr.write('x' * 100_000)")
    launch = launches.start("--quiet", name, stderr=subprocess.PIPE)
    time.sleep(0.8)
    with launch.process.stderr as output:
        assert output.read() == b"x" * 100_000
    assert launch.wait() == 0


def test_nohup_is_respected(script, launches):
    name = script("publish('ready'); await_file('finish')")
    launch = launches.start(name, launcher=["nohup", *LAUNCHER])
    published("ready")
    launch.process.send_signal(signal.SIGHUP)
    time.sleep(0.2)
    Path("finish").touch()
    assert launch.wait() == 0


@pytest.mark.parametrize("victim", ["process group", "supervisor"])
def test_nothing_survives_a_kill(script, launches, victim):
    launch = launches.start("--num_gpus", 2, script(f"{START_FAMILY}\n        time.sleep(600)"))
    families = launches.families([0, 1])
    [supervisor] = launch.process.children()
    if victim == "supervisor":
        supervisor.kill()
        assert launch.wait() == 128 + signal.SIGKILL
        assert launch.last_line.endswith("The launcher's supervisor was killed by SIGKILL.")
    else:
        os.killpg(launch.process.pid, signal.SIGKILL)
        assert launch.wait() == -signal.SIGKILL
    wait_until(lambda: not any(map(is_alive, [supervisor, *families])))


class Terminal:
    def __init__(self):
        self.ours, self.theirs = os.openpty()
        self.screen = b""

    def as_launch_options(self):
        def control():
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        return dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs) | {"preexec_fn": control}

    def expect(self, text):
        def is_shown():
            if select.select([self.ours], [], [], 0)[0]:
                self.screen += os.read(self.ours, 1 << 16)
            return text in self.screen

        wait_until(is_shown)


@pytest.fixture
def terminal():
    opened = Terminal()
    fcntl.ioctl(opened.ours, termios.TIOCSWINSZ, b"\x21\x00\x77\x00\x00\x00\x00\x00")
    yield opened
    for descriptor in (opened.ours, opened.theirs):
        with contextlib.suppress(OSError):
            os.close(descriptor)


def test_progress_bars_and_pdb_work_on_a_terminal(script, launches, terminal):
    name = script("""
        sys.stderr.write(f"\\r50% of {os.get_terminal_size(2).columns} columns")
        breakpoint()
        pass
    """)
    launch = launches.start(name, **terminal.as_launch_options())
    terminal.expect(b"\r50% of 119 columns")
    terminal.expect(b"(Pdb) ")
    os.write(terminal.ours, b"p 6 * 7000\n")
    terminal.expect(b"42000")
    os.write(terminal.ours, b"continue\n")
    assert launch.wait() == 0


def test_ctrl_c_interrupts_each_rank_once(script, launches, terminal):
    name = script("""
        try:
            publish(f"ready{rank}")
            await_file("never")
        except KeyboardInterrupt:
            time.sleep(0.3)
            publish(f"saved{rank}")
    """)
    launch = launches.start("--num_gpus", 2, name, **terminal.as_launch_options())
    published("ready0"), published("ready1")
    os.write(terminal.ours, b"\x03")
    terminal.expect(b"stopped by SIGINT")
    assert launch.wait() == 130
    assert Path("saved0").exists() and Path("saved1").exists()
