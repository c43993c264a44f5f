"""`optimizer.state`, for an optimizer whose state is on the fragments.

Note [Viewing the state]
------------------------
The script gets a plain dict for each parameter that it asks for, made from a snapshot. Before the
state is next used, `adopt_edits` writes back each entry that was replaced, removed or changed in
place. So a script that never looks pays nothing, and the optimizer may store its state in any form.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from zerocore.errors import UsageError
from zerocore.torch_internals import version_of
from zerocore.zero.params import Fragment, lookup_trained


class _Entries(dict[str, Any]):
    """One parameter's state, and what it was when the script got it."""

    parameter: torch.Tensor
    shown: dict[str, tuple[Any, object]]

    def show(self, values: dict[str, Any]) -> None:
        self.clear()
        self.update(values)
        self.shown = {key: (value, _version(value)) for key, value in values.items()}

    def changes(self) -> tuple[dict[str, Any], set[str]]:
        """The entries that are new or edited, and the keys that are gone."""
        same = {k for k, (v, n) in self.shown.items() if self.get(k) is v and _version(v) == n}
        return {k: v for k, v in self.items() if k not in same}, self.shown.keys() - self.keys()

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class StateView(MutableMapping[Any, Any]):
    """Like torch's, it gives an empty dict for a parameter without state."""

    def __init__(self, source: torch.optim.Optimizer) -> None:
        self.plain = source.state  # Of parameters that no engine trains.
        self._source = weakref.ref(source)
        self._lent: dict[int, _Entries] = {}
        self._held: weakref.WeakValueDictionary[int, _Entries] = weakref.WeakValueDictionary()

    @classmethod
    def install(cls, source: Any) -> "StateView":
        """The optimizer's view, which is put before its own dict if it has none."""
        if not isinstance(source.state, cls):
            source.state = cls(source)
        return source.state

    def __getitem__(self, parameter: Any) -> Any:
        if (fragment := self._fragment(parameter)) is None:
            return self.plain[parameter]
        if id(parameter) not in self._lent:
            entries = self._held.setdefault(id(parameter), _Entries())
            entries.parameter = parameter
            entries.show(_read(fragment))
            self._lent[id(parameter)] = entries
        return self._lent[id(parameter)]

    def __setitem__(self, parameter: Any, state: Mapping[str, Any]) -> None:
        if self._fragment(parameter) is None:
            self.plain[parameter] = state
        else:
            values, entries = dict(state), self[parameter]
            entries.clear()
            entries.update(values)

    def __delitem__(self, parameter: Any) -> None:
        if self._fragment(parameter) is None:
            del self.plain[parameter]
        else:
            self[parameter].clear()

    def __contains__(self, parameter: Any) -> bool:
        return bool(self[parameter]) if self._fragment(parameter) else parameter in self.plain

    def __iter__(self) -> Iterator[Any]:
        source = self._source()
        listed = (p for group in (source.param_groups if source else ()) for p in group["params"])
        return iter([*(p for p in listed if self._fragment(p) and self[p]), *self.plain])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"StateView({list(self.values())})"

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def pop(self, parameter: Any, *default: Any) -> Any:
        if self._fragment(parameter) is None or parameter not in self:
            return self.plain.pop(parameter, *default)
        state = dict(self[parameter])
        del self[parameter]
        return state

    def clear(self) -> None:
        for parameter in self:
            del self[parameter]

    def adopt_edits(self) -> None:
        """Write the script's edits to the fragments."""
        edits = [(self._fragment(e.parameter), *e.changes()) for e in self._lent.values()]
        for fragment, edited, removed in edits:
            if fragment and (edited or removed):
                _write(fragment, edited, removed)
        self.refresh()

    def refresh(self) -> None:
        """Follow a change of the state, in the dicts that the script still holds."""
        self._lent.clear()
        for entries in list(self._held.values()):
            if self._fragment(entries.parameter):
                self[entries.parameter]

    def _fragment(self, parameter: Any) -> Fragment | None:
        fragment = lookup_trained(parameter)
        return fragment if fragment and _optimizer(fragment).source is self._source() else None


def plain_state(source: torch.optim.Optimizer) -> Any:
    """The optimizer's own dict of states, from behind any view."""
    return source.state.plain if isinstance(source.state, StateView) else source.state


def _optimizer(fragment: Fragment) -> Any:
    assert fragment.bucket.model is not None
    return fragment.bucket.model.optimizer


def _version(value: Any) -> object:
    """With the address and a count's value, since an edit through `.data` raises no version."""
    if not torch.is_tensor(value):
        return None
    return version_of(value), value.data_ptr(), value.is_cpu and not value.ndim and float(value)


def _read(fragment: Fragment) -> dict[str, Any]:
    state = _optimizer(fragment).snapshot(fragment).without_zenflow()
    # Aliases, so that assigning to their `.data` cannot part the state from the store.
    values = state.shared | {key: flat.detach() for key, flat in state.elements.items()}
    if fragment.bucket.plan.sharding.optimizer_shards == 1:
        values |= {key: fragment.info.unflatten(flat) for key, flat in state.elements.items()}
    if isinstance(values.get("step"), int):  # As torch keeps it.
        values["step"] = torch.tensor(float(values["step"]), device="cpu")
    return values


def _write(fragment: Fragment, edited: dict[str, Any], removed: set[str]) -> None:
    optimizer, info = _optimizer(fragment), fragment.info
    state = optimizer.snapshot(fragment)
    for key in removed | edited.keys():
        state.shared.pop(key, None)
        state.elements.pop(key, None)
    for key, value in edited.items():
        if key == "step":
            state.shared[key] = torch.tensor(float(value), device="cpu")
        elif torch.is_tensor(value) and value.shape == info.shape:
            own = info.flatten(value)[fragment.elements]
            state.elements[key] = own.to(fragment.bucket.plan.master_dtype, copy=True)
        elif fragment.is_per_element(value):
            state.elements[key] = value
        elif torch.is_tensor(value) and value.ndim:
            raise UsageError(
                f"optimizer.state has {key!r} of shape {list(value.shape)} for {info.name}. Assign "
                "a tensor of the parameter's full shape, or one like the tensor that was there."
            )
        else:
            state.shared[key] = value
    optimizer.restore(fragment, state)
