"""`zerocore check CONFIG`: say what each key will do, without starting any rank."""

import argparse
import io
import sys

from rich.console import Console
from rich.text import Text

from zerocore.config import Config, resolve_batch_sizes
from zerocore.config.loading import Review, review_config
from zerocore.config.survey import Finding, Outcome
from zerocore.errors import ConfigError

_STYLES = {
    Outcome.WORKS: "green",
    Outcome.NO_EFFECT: "yellow",
    Outcome.UNKNOWN: "yellow",
    Outcome.REFUSED: "red",
    Outcome.INVALID: "red",
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="zerocore check",
        description="Say what each key of a config will do. Exits with 1 if it cannot be used.",
    )
    parser.add_argument("config", help="the path of a DeepSpeed JSON config")
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="also check the batch sizes for N ranks in all"
    )
    options = parser.parse_args(argv)
    if options.ranks is not None and options.ranks < 1:
        parser.error("--ranks must be 1 or more")

    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a config's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
    try:
        review = review_config(options.config)
        _check_is_config(review, options.config)
    except ConfigError as error:
        Console(stderr=True, soft_wrap=True).print(Text(str(error), "red"))
        return 1
    batch = ""
    if review.config is not None:
        _judge_classes(review.config, review)
        batch = _judge_batch(review.config, review, options.ranks)

    for finding in review.findings.values():
        label = (f"{finding.outcome.value:<10}", _STYLES.get(finding.outcome, "dim"))
        console.print(Text.assemble(label, str(finding)))
    verdict = "cannot" if review.errors else "can"
    counts = f"Errors: {len(review.errors)}. Warnings: {len(review.warnings)}."
    console.print(f"\n{batch}The config {verdict} be used. {counts}")
    return 1 if review.errors else 0


def _check_is_config(review: Review, source: str) -> None:
    """Unknown keys only draw warnings, so any other JSON file would pass."""
    keys = {path[0] for path in review.findings}
    is_warned_of = any(each.outcome is Outcome.UNKNOWN for each in review.findings.values())
    if is_warned_of and keys.isdisjoint(Config.model_fields):
        raise ConfigError(
            f"{source[:300]} has none of a DeepSpeed config's keys. Pass the file that has "
            "train_batch_size or zero_optimization at its top level."
        )


def _judge_classes(config: Config, review: Review) -> None:
    """Add what would stop the optimizer or the schedule from being built, "auto" aside."""
    for name, section in (("optimizer", config.optimizer), ("scheduler", config.scheduler)):
        for key, text in (section.obstacles() if section else {}).items():
            path = (name, *key.split("."))
            found = review.findings.get(path)
            if found is None or found.outcome is not Outcome.AUTO:
                value = found.value if found else None
                review.findings[path] = Finding(f"{name}.{key}", value, Outcome.INVALID, text)


def _judge_batch(config: Config, review: Review, ranks: int | None) -> str:
    """A line on the batch sizes; a mismatch becomes a finding instead."""
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    steps = config.gradient_accumulation_steps
    if total is None and micro is None:
        return "The caller must fill in train_micro_batch_size_per_gpu or train_batch_size.\n"
    if ranks is None:  # Three sizes fit one number of ranks at most; fewer fit one rank, or none.
        ranks = max(1, total // (micro * steps)) if total and micro and steps else 1
    try:
        sizes = resolve_batch_sizes(config, ranks)
    except ConfigError as error:
        path = ("train_batch_size",)
        review.findings[path] = Finding(path[0], total, Outcome.INVALID, str(error))
        return ""
    return (
        f"Batch of {sizes.total} = micro-batch {sizes.micro} x accumulation steps "
        f"{sizes.accumulation_steps} x ranks {ranks}.\n"
    )
