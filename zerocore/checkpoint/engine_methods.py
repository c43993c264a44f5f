"""The engine's checkpoint methods."""


class CheckpointMethods:
    """The part of `Engine` that saves and loads."""

    def _raise_save_errors(self) -> None:
        """Called by all ranks before each update."""

    def _finish_saves(self) -> None:
        """Called by `destroy`."""
