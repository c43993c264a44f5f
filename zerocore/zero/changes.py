"""Noticing that the script has changed the model or the optimizer since the buckets were built."""

import operator
from collections.abc import Sequence
from itertools import chain

import torch
from torch import nn

from zerocore.torch_internals import as_plain_tensors
from zerocore.zero.describe import ParamGroups
from zerocore.zero.params import ParamInfo

_own_members = operator.attrgetter("_modules", "_parameters")


class ChangeDetector:
    """It is asked at each forward, so it walks the model only once some object is another."""

    def __init__(self, model: nn.Module, groups: ParamGroups, infos: Sequence[ParamInfo]) -> None:
        self._model, self._groups = model, groups
        self._names = self._current_names()
        self._group_of = self._current_groups()
        self._frozen = [i for i in infos if id(i.parameter) in self._group_of and not i.is_trained]
        self._sizes = self._group_sizes()
        self._remember_objects()

    def find(self) -> str | None:
        """A change that calls for other buckets, in words, if there is one."""
        with as_plain_tensors():
            for info in self._frozen:
                if info.parameter.requires_grad:
                    return f"{info.name} was unfrozen"
        objects = self._current_objects()
        if len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects)):
            return None
        if not all(isinstance(each, nn.Parameter) for each in self._model.parameters()):
            return None  # As inside torch.func.functional_call, which will put them back.

        names = self._current_names()
        for now, before, verb in ((names, self._names, "added"), (self._names, names, "removed")):
            if name := next((name for key, name in now.items() if key not in before), None):
                return f"{name} was {verb}"
        if self._current_groups() != self._group_of:
            return "the optimizer's groups have changed, as by add_param_group"
        self._remember_objects()  # A wrapper has come or gone. The parameters keep their names.
        return None

    def is_joining_optimizer(self, parameter: torch.Tensor) -> bool:
        """Whether a parameter that is not trained may be after the next rebuild. It is quick."""
        return id(parameter) in self._group_of or self._group_sizes() != self._sizes

    def _remember_objects(self) -> None:
        self._modules = list(self._model.modules())
        self._objects = self._current_objects()

    def _current_objects(self) -> list[object]:
        members = (each.values() for each in chain.from_iterable(map(_own_members, self._modules)))
        listed = ([group, *group["params"]] for group in self._groups)
        return [*chain.from_iterable(members), *chain.from_iterable(listed)]

    def _current_names(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self._model.named_parameters()}

    def _current_groups(self) -> dict[int, int]:
        return {id(p): index for index, group in enumerate(self._groups) for p in group["params"]}

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._groups]
