"""`engine.compile`."""


class CompileMethods:
    """The part of `Engine` that hands the model to torch.compile."""
