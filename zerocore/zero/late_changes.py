"""Noticing changes to the model or optimizer that came too late to be given a bucket."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from zerocore.zero.registry import Entry


class LateChanges:
    """Compares the model and optimizer with what `initialize` saw."""

    def __init__(
        self, model: nn.Module, entries: Sequence[Entry], param_groups: Sequence[Mapping[str, Any]]
    ) -> None:
        self._model = model
        self._known = {id(entry.parameter) for entry in entries}
        self._param_groups = param_groups
        self._group_sizes = self._sizes()
        listed = {id(parameter) for group in param_groups for parameter in group["params"]}
        self._frozen = [e for e in entries if id(e.parameter) in listed and not e.is_trained]

    def find(self) -> str | None:
        """What would go untrained in silence, and the remedy."""
        if self._sizes() != self._group_sizes:
            return (
                "The optimizer's parameters changed after `initialize`, as by add_param_group. "
                "Give it all its groups first, or call `initialize` again."
            )
        for entry in self._frozen:
            if entry.parameter.requires_grad:
                return (
                    f"{entry.name} was unfrozen after `initialize`, and has no optimizer state. "
                    "Leave it trainable for `initialize` and freeze it afterwards."
                )
        for name, parameter in self._model.named_parameters():
            if id(parameter) not in self._known and parameter.requires_grad:
                return (
                    f"{name} was added to the model after `initialize`, so it is not trained. "
                    "Add it before `initialize`, or call `initialize` again."
                )
        return None

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._param_groups]
