"""`zerocore plan MODEL`: say whether a job fits, and what would make it fit."""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from zerocore.errors import UsageError
from zerocore.log import logger


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_args(argv))
    as_json, target = options.pop("json"), options.pop("write_config")
    if target and options["device_memory"] is None:
        raise UsageError("--write-config needs --device-memory, to know what has to fit.")
    from zerocore.memory import plan  # It imports torch, which --help need not wait for.

    with contextlib.redirect_stdout(sys.stderr):  # A model's own prints would spoil the JSON.
        result = plan(**options)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)

    if target and result.config is None:
        logger.error(f"No config is known to fit, so {target} was not written.")
        return 1
    if target:
        try:
            target.write_text(json.dumps(result.config, indent=2) + "\n")
        except OSError as error:
            raise UsageError(f"{target} cannot be written: {error.strerror}.") from error
        logger.info(f"Wrote a config that fits to {target}.")
        return 0
    return 1 if result.fits is False else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zerocore plan",
        description="Predict a job's peak memory, activations included, without a GPU and without "
        "allocating its weights. Exits with 1 if it does not fit and no config was written.",
    )
    add = parser.add_argument
    add("model", help="a Hugging Face name or config folder, or module:factory")
    add(
        "--input",
        dest="inputs",
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="an argument of forward for one sample, as in input_ids=512 or 3x224x224; repeat it",
    )
    add("--config", help="the JSON config; by default stage 0 in fp32")
    add("--ranks", type=int, default=1, metavar="N", help="ranks in all (default 1)")
    add("--ranks-per-host", type=int, metavar="N", help="by default all are on one host")
    add("--device", choices=["gpu", "cpu"], help="what to plan for; by default this machine's kind")
    add("--device-memory", metavar="SIZE", help="of each device, as in 16GiB; needed for a verdict")
    add("--host-memory", metavar="SIZE", help="of each host; by default it is not checked")
    add("--reserve", metavar="SIZE", help="device memory to leave free; by default 10%% of a GPU")
    add("--micro-batch", type=int, metavar="N", help="overrides the config's")
    add("--attention", metavar="NAME", help="a Hugging Face model's attention, such as eager")
    add("--lora", type=int, metavar="RANK", help="train only adapters, on every linear layer")
    add("--load-in-4bit", action="store_true", help="keep the weights under the adapters in 4 bits")
    add("--optimizer", metavar="NAME", help="as Trainer's --optim, or module:Class")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    add("--write-config", type=Path, metavar="PATH", help="write the cheapest config that fits")
    return parser
