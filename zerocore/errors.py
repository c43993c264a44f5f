"""The failures that a caller may want to tell apart."""


class ZerocoreError(RuntimeError):
    """Base of every error that zerocore raises on purpose."""


class ConfigError(ZerocoreError, ValueError):
    """The config, or an argument that stands in for part of it, cannot be used."""


class UsageError(ZerocoreError):
    """A call was made at the wrong time, or on something that it does not apply to."""


class UnsupportedError(ZerocoreError):
    """The request is valid for PyTorch or DeepSpeed, but zerocore does not do it."""


class RankMismatchError(ZerocoreError):
    """Ranks disagree on the call, the model or the config."""


class RankLostError(ZerocoreError):
    """A rank has exited, or did not answer within the timeout."""


class CheckpointError(ZerocoreError):
    """A checkpoint cannot be written, or what was read is damaged or does not fit the engine."""


class DiskError(ZerocoreError):
    """The disk that state is offloaded to has no room for it, or has failed."""


class NonFiniteGradientError(ZerocoreError):
    """Gradients stay Inf or NaN, so training cannot go on."""
