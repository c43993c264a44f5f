"""`zerocore export CHECKPOINT OUT`: write a checkpoint's weights as safetensors."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from zerocore.errors import CheckpointError

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def main(argv: list[str]) -> int:
    parser = _parser("zerocore export", "Write a checkpoint's weights as sharded safetensors.")
    parser.add_argument(
        "--dtype",
        choices=[*_DTYPES.values(), *_DTYPES],
        help="of floating-point tensors (default: float32, or float64 where they are that)",
    )
    parser.add_argument(
        "--adapter", metavar="NAME", help="which of several LoRA adapters (default: the first)"
    )
    parser.add_argument(
        "--merge", action="store_true", help="add the LoRA adapter to its base model's weights"
    )
    parser.add_argument(
        "--base", metavar="MODEL", help="for --merge: the base model's folder or name, if it moved"
    )
    options = parser.parse_args(argv, argparse.Namespace(safe_serialization=True))
    if options.base and not options.merge:
        parser.error("--base is only used with --merge")

    # Imported late, so that --help and a mistyped flag do not wait for torch.
    from zerocore.checkpoint import folder, hugging_face, lora
    from zerocore.checkpoint.tensors import DTYPES

    given, output = folder.to_read(options.checkpoint), folder.to_write(options.out)
    options.checkpoint = save_dir = hugging_face.find_save_dir(given, options.tag)
    options.dtype = options.dtype and DTYPES[_DTYPES.get(options.dtype, options.dtype)]
    is_needed = bool(options.merge or options.adapter)
    adapter = lora.find_adapter(save_dir, options.tag, options.adapter, is_needed)
    with file_progress("Exporting") as progress:
        if adapter is None:
            files = _export(options, progress)
        elif options.merge:
            files = adapter.merge(output, options.base, options.dtype, options.max_shard_size)
        else:
            files = adapter.write(output, options.dtype, progress)
        beside = folder.require_tag(save_dir.resolve(), options.tag).parent
        hugging_face.copy_tokenizer([beside, given], output)
    print(*files, sep="\n")
    return 0


def zero_to_fp32(argv: list[str] | None = None) -> int:
    """What the zero_to_fp32.py in a folder of checkpoints runs."""
    parser = _parser("zero_to_fp32.py", "Write a checkpoint's weights as float32 torch files.")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    options = parser.parse_args(argv, argparse.Namespace(dtype=None))
    try:
        with file_progress("Exporting") as progress:
            files = _export(options, progress)
    except CheckpointError as error:
        parser.exit(2, f"{error}\n")
    print(*files, sep="\n")
    return 0


@contextmanager
def file_progress(description: str) -> Iterator[Callable[..., None]]:
    """A bar for bytes written, to call with their number and, if it is known, the total."""
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(description, total=None)
        try:
            yield lambda written, total=None: bar.update(task, advance=written, total=total)
        except OSError as error:
            raise CheckpointError(f"{error.filename}: {error.strerror}.") from error


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=name, description=description)
    parser.add_argument("checkpoint", help="the folder of the checkpoints, or of one tag")
    parser.add_argument("out", help="the folder to write to")
    parser.add_argument("-t", "--tag", help="the tag to read (default: the latest)")
    parser.add_argument(
        "--max_shard_size", default="5GB", metavar="SIZE", help="of one file (default: 5GB)"
    )
    parser.add_argument(
        "--exclude_frozen_parameters", action="store_true", help="leave out what was not trained"
    )
    return parser


def _export(options: argparse.Namespace, progress: Callable[..., None]) -> list[Path]:
    from zerocore.checkpoint.export import export

    return export(
        options.checkpoint,
        options.out,
        options.tag,
        options.dtype,
        options.max_shard_size,
        options.exclude_frozen_parameters,
        options.safe_serialization,
        progress,
    )
