import os
import shutil
import textwrap
from pathlib import Path

import pytest

from tests.launcher.running import Launches, free_port
from tests.launcher.sshd import HOSTS, running_sshd
from zerocore.cache import cache_directory


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """Each test has a folder of its own, as its home and its working directory."""
    monkeypatch.chdir(tmp_path)
    # The cache would follow HOME, and every rank would compile the host ops again.
    monkeypatch.setenv("ZEROCORE_CACHE_DIR", str(cache_directory()))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ZEROCORE_ACCELERATOR", "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for name in ("RANK", "OMP_NUM_THREADS", "DS_ENV_FILE", "PDSH_SSH_ARGS_APPEND"):
        monkeypatch.delenv(name, raising=False)
    original = os.environ.copy()
    yield tmp_path
    os.environ.clear()
    os.environ.update(original)


@pytest.fixture
def script(workspace):
    """Writes train.py, after a preamble of the names that the test scripts share."""
    preamble = """
        import json, os, signal, subprocess, sys, time
        from pathlib import Path

        rank = int(os.environ["RANK"])

        def publish(name, value=None):
            Path(f"{name}.tmp").write_text(json.dumps(value))
            os.replace(f"{name}.tmp", name)

        def await_file(name):
            while not os.path.exists(name):
                time.sleep(0.01)
    """

    def write(body):
        (workspace / "train.py").write_text(textwrap.dedent(preamble) + textwrap.dedent(body))
        return "train.py"

    return write


@pytest.fixture
def without_torch(monkeypatch):
    folder = Path(__file__).with_name("without_torch")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def launches(workspace):
    started = Launches(workspace)
    yield started
    started.close()


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as flags:
        yield flags


@pytest.fixture
def two_nodes():
    Path("hosts").write_text("".join(f"{host} slots=1\n" for host in HOSTS))
    return ["--hostfile", "hosts", "--master_port", free_port()]


@pytest.fixture
def mpirun():
    if not shutil.which("ompi_info"):
        pytest.skip("needs Open MPI; run .ci/setup-sshd")
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    os.environ.update(OMPI_MCA_oob_tcp_if_include="lo")
