"""An optimizer's methods other than `step`, such as a schedule-free one's `eval`.

One that goes through its parameters or its state borrows the whole parameters, as `step` does, and
all ranks must call it. The loan begins only at that moment, since Trainer calls `train` before
every micro-batch, and scripts call getters on one rank.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from zerocore.optim.kinds import names_used_by, own_methods
from zerocore.optim.whole.family import Family
from zerocore.optim.whole.optimizer import WholeAdapter
from zerocore.zero.model import ShardedModel


def wrap_methods(source: torch.optim.Optimizer, model: ShardedModel) -> None:
    """Until the model is closed. A method that uses gradients works on the script's own view."""
    borrower = _Borrower(source, model)
    for member in Family(source).members.values():
        for name, method in own_methods(member):
            is_taken = name in vars(member) or hasattr(torch.optim.Optimizer, name)
            if not (is_taken or name.startswith("_") or "grad" in names_used_by(method)):
                call = f"{type(member).__name__}.{name}"
                vars(member)[name] = borrower.wrap(call, getattr(member, name))
                model.on_close.callback(vars(member).pop, name, None)


class _Borrower:
    def __init__(self, source: torch.optim.Optimizer, model: ShardedModel) -> None:
        self._source, self._model = source, weakref.ref(model)
        self._is_waiting = False

    def wrap(self, call: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with self._on_first_use(call):
                result = method(*args, **kwargs)
            if isinstance(result, AbstractContextManager):  # Its code has yet to run.
                return self._wrap_block(call, result)
            return result

        return wrapper

    @contextmanager
    def _wrap_block(self, call: str, block: AbstractContextManager[Any]) -> Iterator[Any]:
        with ExitStack() as stack:
            value = self.wrap(call, type(block).__enter__)(block)
            stack.push(self.wrap(call, block.__exit__))
            yield value

    @contextmanager
    def _on_first_use(self, call: str) -> Iterator[None]:
        model = self._model()
        adapter = model and model.optimizer
        if not isinstance(adapter, WholeAdapter) or adapter.is_lent or self._is_waiting:
            yield
            return
        family = adapter.family
        places = [(group, "params") for group in family.groups().values()]
        places += [(vars(m), "state") for m in family.members.values() if "state" in vars(m)]
        with ExitStack() as loan, ExitStack() as waiting:

            def begin(holder: dict[str, Any], key: str) -> Any:
                if self._is_waiting:
                    waiting.close()
                    loan.enter_context(_borrowing(adapter.model, call))
                return holder[key]

            self._is_waiting = True
            waiting.callback(setattr, self, "_is_waiting", False)
            for holder, key in places:
                waiting.callback(_put_back, holder, key, holder[key])
                holder[key] = _Deferred(functools.partial(begin, holder, key))
            yield


@contextmanager
def _borrowing(model: ShardedModel, call: str) -> Iterator[None]:
    model.check_on_device(f"{call}()")
    model.follow_changes()
    assert isinstance(model.optimizer, WholeAdapter)
    with model.collectives.writing_shards(call):
        model.adopt_edits()
        with model.optimizer.lending(call):
            yield
    model.all_gather_params(call)


def _put_back(holder: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(holder[key], _Deferred):  # Else the method has assigned another.
        holder[key] = value


class _Deferred:
    """Stands for the list or dict that a function gives, and calls that at each use."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self._get = get

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get(), name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._get())

    def __len__(self) -> int:
        return len(self._get())

    def __contains__(self, key: Any) -> bool:
        return key in self._get()

    def __getitem__(self, key: Any) -> Any:
        return self._get()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._get()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._get()[key]
