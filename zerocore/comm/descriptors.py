"""Making room for a large job's sockets under the limit on open files, which is often 1,024."""

import resource

import psutil

from zerocore.errors import ConfigError

# What must remain for a checkpoint's files and a loader's workers.
_LEAST_SPARE = 64
# What a script is used to, and so keeps if the hard limit allows.
_USUAL_SPARE = 1024


def reserve_descriptors(count: int, purpose: str) -> None:
    """Raise the soft limit so that `count` more can be opened. `purpose` is for the error."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + count
    if needed + _LEAST_SPARE > hard:
        raise ConfigError(
            f"{purpose} needs {needed + _LEAST_SPARE} open files in this process, but the hard "
            f"limit is {hard}. Raise it to {needed + _USUAL_SPARE} or more: `nofile` in "
            "/etc/security/limits.conf, LimitNOFILE for a service such as slurmd, or "
            "`--ulimit nofile=N` for a container."
        )
    if needed + _USUAL_SPARE > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed + _USUAL_SPARE, hard), hard))
