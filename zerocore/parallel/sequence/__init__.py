"""Sequence parallelism, as in DeepSpeed-Ulysses: each rank has a part of every sequence."""
