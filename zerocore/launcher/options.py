"""The launcher's flags. Names and meanings are DeepSpeed's, where it has them."""

import argparse
import math
import shlex
from collections.abc import Mapping

from zerocore import __version__
from zerocore.errors import UnsupportedError

_LAUNCHERS = ("ssh", "pdsh", "slurm", "openmpi")


def parse_options(argv: list[str], subcommands: Mapping[str, str]) -> argparse.Namespace:
    parser = _build_parser(subcommands)
    options = parser.parse_args(argv)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("name a script to run, as in `zerocore --num_gpus 2 train.py`")
    if options.include and options.exclude:
        parser.error("give --include or --exclude, not both")
    if (options.include or options.exclude) and (options.num_nodes or options.num_gpus):
        parser.error("--include and --exclude choose the slots, so drop --num_nodes and --num_gpus")
    if options.no_ssh and options.node_rank < 0:
        parser.error("--no_ssh needs --node_rank, this node's place in the hostfile from 0")
    if options.node_rank > 0 and not options.no_ssh:
        parser.error("--node_rank needs --no_ssh, or every node would start the whole job")
    if options.no_ssh and options.launcher in ("slurm", "openmpi"):
        parser.error(f"give --no_ssh or --launcher {options.launcher}, not both")
    if options.launcher not in _LAUNCHERS:
        raise UnsupportedError(
            f"--launcher {options.launcher} is not supported. Use one of {', '.join(_LAUNCHERS)}, "
            "or start `python SCRIPT` with your own mpirun: zerocore reads its variables."
        )
    options.launcher = options.launcher.replace("pdsh", "ssh")
    if options.autotuning:
        raise UnsupportedError("--autotuning is not supported. Remove the flag.")
    if options.elastic_training:
        raise UnsupportedError(
            "--elastic_training is not supported. Use --max_restarts N, or for nodes that come "
            "and go, `zerocore exec -- torchrun --nnodes MIN:MAX`."
        )
    return options


def _build_parser(subcommands: Mapping[str, str]) -> argparse.ArgumentParser:
    listing = "".join(f"\n  {name:<10}{purpose}" for name, purpose in subcommands.items())
    parser = argparse.ArgumentParser(
        prog="zerocore",
        usage="zerocore [FLAGS] SCRIPT [ARGS...]\n       zerocore COMMAND [ARGS...]",
        description=f"Start a training script on every device of every node.\n\ncommands:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # argparse would also try the script's own flags as abbreviations of these.
        allow_abbrev=False,
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"zerocore {__version__}")
    _add_resource_flags(parser.add_argument_group("resources"))
    _add_process_flags(parser.add_argument_group("processes"))
    _add_network_flags(parser.add_argument_group("several nodes"))
    parser.add_argument("--autotuning", help=argparse.SUPPRESS)
    parser.add_argument("--elastic_training", action="store_true", help=argparse.SUPPRESS)
    return parser


def _add_resource_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "--num_gpus",
        "--num_gpu",
        "--num_accelerators",
        type=_count,
        metavar="N",
        help="ranks on each node (default: one for each device); without GPUs, CPU ranks",
    )
    add("--num_nodes", type=_count, metavar="N", help="use the first N hosts")
    add("-H", "--hostfile", metavar="FILE", help="lines of `HOST slots=N` (default: /job/hostfile)")
    add("-i", "--include", metavar="SLOTS", help="use only these, as in worker-0@worker-1:0,2")
    add("-e", "--exclude", metavar="SLOTS", help="use all but these")


def _add_process_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    kind = group.add_mutually_exclusive_group().add_argument
    kind("-m", "--module", action="store_true", help="SCRIPT is a module, as for `python -m`")
    kind("--no_python", action="store_true", help="SCRIPT is a program to run directly")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank=N to the script")
    add(
        "--no_deepspeed_alias",
        action="store_true",
        help="leave `import deepspeed` alone; by default it gives zerocore",
    )
    add("--bind_cores_to_rank", action="store_true", help="pin each rank to cores of its own")
    add("--bind_core_list", type=_cores, metavar="CORES", help="pin to these, as in 0-7,16-23")
    add("--enable_each_rank_log", metavar="DIR", help="send each rank's output to a file in DIR")
    add(
        "--grace_period",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="how long a rank has to exit before it is killed (default: 30)",
    )
    add(
        "--save_timeout",
        type=_seconds,
        default=1800.0,
        metavar="SECONDS",
        help="how long a job that is told to stop waits for saves under way (default: 1800)",
    )
    add(
        "--max_restarts",
        type=_whole_number,
        default=0,
        metavar="N",
        help="start all ranks again after a failure, up to N times (default: 0)",
    )
    add("--save_pid", action="store_true", help="keep the launcher's id in /tmp/PID.deepspeed")
    add("--dry_run", action="store_true", help="print what would be started, and start nothing")
    add(
        "--log_level",
        type=str.lower,
        choices=("debug", "info", "warning", "error", "critical"),
        default="info",
        help="of the launcher's own messages",
    )
    add(
        "-q",
        "--quiet",
        dest="log_level",
        action="store_const",
        const="error",
        help="the same as --log_level error",
    )


def _add_network_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--master_addr", metavar="HOST", help="where ranks meet (default: the first host)")
    add(
        "--master_port",
        type=_port,
        metavar="PORT",
        help="default: a free port on one node, 29500 on several",
    )
    add(
        "--launcher",
        type=str.lower,
        default="ssh",
        metavar="NAME",
        help="ssh (the default; pdsh means the same), slurm or openmpi",
    )
    add(
        "--launcher_args",
        type=shlex.split,
        default=[],
        metavar="ARGS",
        help="more arguments for ssh, srun or mpirun",
    )
    add("--ssh_port", type=_port, metavar="PORT", help="the port of sshd on the nodes")
    add("--venv_script", metavar="FILE", help="a shell script that ssh sources on each node")
    add("--force_multi", action="store_true", help="use the launcher even for this host alone")
    add("--no_ssh", action="store_true", help="start only this node; run the same on the others")
    add("--node_rank", type=int, default=-1, metavar="N", help="this node's place, for --no_ssh")
    add(
        "--connection_timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long a node may be silent before it counts as lost (default: 60)",
    )
    add("--no_ssh_check", action="store_true", help="accepted; there is no separate check to skip")


def _count(text: str) -> int | None:
    if text == "-1":  # DeepSpeed's way to say "all".
        return None
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0, not {text!r}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port up to 65535, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")


def _cores(text: str) -> list[int]:
    cores: list[int] = []
    for span in text.split(","):
        first, dash, last = span.strip().partition("-")
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < 2**16):
            raise argparse.ArgumentTypeError(f"expected cores such as 0-7,16, not {text!r}")
        cores += range(int(first), int(last) + 1)
    if len(set(cores)) < len(cores):
        raise argparse.ArgumentTypeError(f"{text!r} names a core twice")
    return cores
