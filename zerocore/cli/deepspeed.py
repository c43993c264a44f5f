"""DeepSpeed's entry points, for `python -m deepspeed.MODULE` and for scripts that call them."""

import argparse
import base64
import json
import sys
import tempfile
from pathlib import Path

from zerocore.cli.main import main
from zerocore.launcher.exports import FORWARDED_PREFIXES


def runner(args: list[str] | None = None) -> None:
    """`launcher.runner.main`, whose callers expect a failure to exit the process."""
    # Some callers add to EXPORT_ENVS, which is this list, and others bind another.
    FORWARDED_PREFIXES.extend(
        getattr(sys.modules.get("deepspeed.launcher.runner"), "EXPORT_ENVS", ())
    )
    if status := main(args):
        sys.exit(status)


def launch(args: list[str] | None = None) -> None:
    """`launcher.launch`: start one node's ranks of the job that `--world_info` describes."""
    parser = argparse.ArgumentParser(prog="deepspeed.launcher.launch", allow_abbrev=False)
    add = parser.add_argument
    add("--world_info", type=_slots_by_host, required=True, help='{"HOST": [SLOT, ...]} in base64')
    add("--node_rank", default="0")
    add("--master_addr", default="127.0.0.1")
    add("--master_port", default="29500")
    add("--save_pid", type=int, default=0)
    for flag in ("--enable_each_rank_log", "--bind_core_list", "--log_level"):
        add(flag)
    for flag in ("--module", "--no_python", "--no_local_rank", "--bind_cores_to_rank", "--quiet"):
        add(flag, action="store_true")
    add("command", nargs=argparse.REMAINDER)
    options = vars(parser.parse_args(args))
    hosts, command = options.pop("world_info"), options.pop("command")
    options["save_pid"], options["no_ssh"] = bool(options["save_pid"]), len(hosts) > 1
    options["include"] = "@".join(f"{host}:{','.join(map(str, hosts[host]))}" for host in hosts)
    with tempfile.TemporaryDirectory(prefix="zerocore-") as folder:
        options["hostfile"] = hostfile = Path(folder, "hostfile")
        hostfile.write_text("".join(f"{host} slots={max(hosts[host]) + 1}\n" for host in hosts))
        flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items() if v]
        runner([*flags, "--", *command])


def env_report(args: list[str] | None = None) -> None:
    """`zerocore report`, which has none of DeepSpeed's flags for leaving parts out."""
    runner(["report"])


def ds_to_universal(args: list[str] | None = None) -> None:
    sys.exit(
        "In this job `deepspeed` is zerocore, whose checkpoints load on any number of ranks as "
        "they are. For one that DeepSpeed wrote, use `zerocore convert`."
    )


def _slots_by_host(text: str) -> dict[str, list[int]]:
    try:
        hosts = json.loads(base64.urlsafe_b64decode(text))
        slots = {host: [int(slot) for slot in hosts[host]] for host in hosts.keys()}  # noqa: SIM118
    except (ValueError, TypeError, AttributeError):
        slots = {}
    if not slots or not all(slots.values()):
        raise argparse.ArgumentTypeError('expected JSON such as {"localhost": [0, 1]}, in base64')
    # One node is this one, whatever its name.
    return slots if len(slots) > 1 else {"localhost": next(iter(slots.values()))}
