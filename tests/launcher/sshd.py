"""A real sshd on loopback, which answers to two host names."""

import contextlib
import os
import shlex
import shutil
import subprocess

import psutil
import pytest

from tests.launcher.running import free_port, wait_until

HOSTS = ("node-a", "node-b")


@contextlib.contextmanager
def running_sshd(folder):
    """Yields the launcher's flags for reaching it."""
    sshd = shutil.which("sshd", path=os.environ["PATH"] + ":/usr/sbin")
    if not (sshd and shutil.which("ssh")) or (os.geteuid() == 0 and not os.path.isdir("/run/sshd")):
        pytest.skip("needs ssh and sshd; run .ci/setup-sshd")
    for key in ("host_key", "user_key"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    port = free_port()
    (folder / "known_hosts").write_text(
        f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}"
    )
    (folder / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {folder}/host_key
        AuthorizedKeysFile {folder}/user_key.pub
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        SetEnv HOME={folder}
    """)
    (folder / "ssh_config").write_text(f"""
        HostName 127.0.0.1
        IdentityFile {folder}/user_key
        IdentityAgent none
        UserKnownHostsFile {folder}/known_hosts
    """)
    log = folder / "sshd.log"
    log.touch()
    server = psutil.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", log])
    try:
        wait_until(lambda: "Server listening" in log.read_text() or server.poll() is not None)
        assert server.poll() is None, log.read_text()
        config = shlex.join(["-F", str(folder / "ssh_config")])
        yield ["--ssh_port", port, f"--launcher_args={config}"]
    finally:
        for process in [*server.children(recursive=True), server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()
