"""Noticing that the script has changed the model or the optimizer since the buckets were built."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import nn

from zerocore.torch_internals import as_plain_tensors, own_members
from zerocore.zero.describe import ParamGroups
from zerocore.zero.params import ParamInfo, lookup
from zerocore.zero.stage3.sharded_param import is_sharded

# What torch.compile and torch's checkpoint wrapper put into names. Scripts apply them at any time.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


class ChangeDetector:
    """It is asked at each forward, so it compares lists of objects, and only then names."""

    def __init__(
        self, model: nn.Module, groups: Callable[[], ParamGroups], infos: Sequence[ParamInfo]
    ) -> None:
        self._model, self._groups = model, groups
        self._known = {id(info.parameter): info for info in infos}
        self._group_of = self._current_groups()
        self._sizes = self._group_sizes()
        self._names = self._current_names()
        self._frozen = [i for i in infos if id(i.parameter) in self._group_of and not i.is_trained]
        self._can_wait: str | None = None
        self._remember_objects()

    def find(self, for_checkpoint: bool = False) -> str | None:
        """A change that calls for other buckets, in words, if there is one."""
        with as_plain_tensors():
            for info in self._frozen:
                if info.parameter.requires_grad:
                    return f"{info.name} was unfrozen"
        objects = self._current_objects()
        is_same = len(objects) == len(self._objects) and all(
            map(operator.is_, objects, self._objects)
        )
        change = None if is_same else self._compare()
        return change or (self._can_wait if for_checkpoint else None)

    def left_alone(self) -> set[int]:
        """The ids of new parameters that need nothing: frozen ones, and other engines'.

        They may be an average or a teacher that the script keeps there. Like buffers, they stay
        as each rank has them.
        """
        listed, ids = self._current_groups(), set()
        for parameter in self._model.parameters():
            if id(parameter) not in self._known and id(parameter) not in listed:
                fragment = lookup(parameter)
                if fragment.bucket.model if fragment else not parameter.requires_grad:
                    ids.add(id(parameter))
        return ids

    def is_joining_optimizer(self, parameter: torch.Tensor) -> bool:
        """Whether a parameter that is not trained may be after the next rebuild. It is quick."""
        return id(parameter) in self._group_of or self._group_sizes() != self._sizes

    def _compare(self) -> str | None:
        if not all(isinstance(each, nn.Parameter) for each in self._model.parameters()):
            return None  # As inside torch.func.functional_call, which will put them back.
        names, self._can_wait = self._current_names(), None
        for key, (name, *_) in names.items():
            if key not in self._names:
                return f"{name} was added"
            if names[key] != self._names[key]:
                return f"{self._names[key][0]} was moved or tied"
        for key in self._names.keys() - names.keys():
            info = self._known[key]
            self._can_wait = f"{info.name} was removed"
            # Some models assign a new frozen parameter in each forward, and not on every rank.
            if info.is_trained or is_sharded(info.parameter):
                return self._can_wait
        if self._current_groups() != self._group_of:
            return "the optimizer's parameter groups were changed"
        self._remember_objects()
        return None

    def _remember_objects(self) -> None:
        self._modules = list(self._model.modules())
        self._objects = self._current_objects()

    def _current_objects(self) -> list[object]:
        members = (each.values() for each in chain.from_iterable(map(own_members, self._modules)))
        listed = ([group, *group["params"]] for group in self._groups())
        return [*chain.from_iterable(members), *chain.from_iterable(listed)]

    def _current_names(self) -> dict[int, list[str]]:
        names, left_alone = defaultdict(list), self.left_alone()
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if id(parameter) not in left_alone:
                names[id(parameter)].append(_WRAPPERS.sub("", name))
        return dict(names)

    def _current_groups(self) -> dict[int, int]:
        return {id(p): index for index, group in enumerate(self._groups()) for p in group["params"]}

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self._groups()]
