"""`zerocore convert CHECKPOINT OUT`: turn a DeepSpeed checkpoint into a zerocore one."""

import argparse

from zerocore.cli.export import file_progress


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="zerocore convert",
        description="Turn a DeepSpeed ZeRO checkpoint, with its optimizer state, into one that "
        "load_checkpoint reads. It needs no DeepSpeed, and runs no code from the pickles.",
    )
    parser.add_argument("checkpoint", help="DeepSpeed's folder, or a tag's folder in it")
    parser.add_argument("out", help="the folder to give load_checkpoint; may be the same")
    parser.add_argument("-t", "--tag", help="the tag to convert (default: the latest)")
    options = parser.parse_args(argv)

    from zerocore.checkpoint.from_deepspeed import convert  # Late: --help need not wait for torch.

    with file_progress("Converting") as progress:
        converted = convert(options.checkpoint, options.out, options.tag, progress)
    print(converted)
    return 0
