"""Tensor parallelism, on torch's DTensor: each rank has a part of every large layer."""
