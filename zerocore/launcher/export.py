"""The zero_to_fp32.py in every folder of checkpoints imports this path, which must not move."""

from zerocore.cli.export import zero_to_fp32

__all__ = ["zero_to_fp32"]
