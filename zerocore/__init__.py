"""zerocore: ZeRO training for PyTorch, behind DeepSpeed's launcher, config and engine API."""

__version__ = "0.1.0"
