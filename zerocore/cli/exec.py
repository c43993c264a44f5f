"""`zerocore exec -- COMMAND`: another launcher, or any program, with zerocore as DeepSpeed."""

import argparse
import os
import signal

from zerocore.compat.alias import with_alias
from zerocore.log import logger


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="zerocore exec",
        usage="zerocore exec -- COMMAND [ARGS...]",
        description="Run a command, such as `accelerate launch`, `torchrun` or `srun`. In it and "
        "in all that it starts, `import deepspeed` and the `deepspeed` command are zerocore.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    command = parser.parse_args(argv).command
    if command[:1] == ["--"]:
        del command[0]
    if not command or not command[0]:
        parser.error("name a command, as in `zerocore exec -- accelerate launch train.py`")

    environment = with_alias(os.environ)
    # torchrun's elastic rendezvous would keep one store through all restarts. Ranks then find the
    # addresses of those before them, and a node that joins is never told where the store is.
    environment.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        logger.error("Cannot run %r: %s. Check its name and PATH.", command[0], error.strerror)
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.
