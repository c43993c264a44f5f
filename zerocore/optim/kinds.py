"""What is known of an optimizer's class. Nothing here runs the optimizer."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch
from torch import optim

from zerocore.errors import UnsupportedError
from zerocore.optim.adam import FusedAdam
from zerocore.optim.lion import Lion
from zerocore.torch_internals import replaced_step

_ELEMENTWISE = (
    *(FusedAdam, Lion, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
# Whether the classes of these modules couple parameters. They are named, so that none is imported.
_COUPLES = {
    "bitsandbytes.optim.": False,
    "schedulefree.": False,
    "torch.optim.": False,
    "torchao.optim.": False,
    "transformers.optimization.": False,
    "zerocore.optim.": False,
    "dadaptation.": True,
    "prodigyopt.": True,
}


def check_steppable(optimizer: optim.Optimizer) -> None:
    """Refuse an optimizer whose `step` the engine cannot call."""
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if isinstance(optimizer, optim.SparseAdam):
        raise UnsupportedError("Gradients are made dense. Use Adam in place of SparseAdam.")
    if closure is not None and closure.default is closure.empty:
        raise UnsupportedError(
            f"{name} needs a closure, which engine.step() does not have. Use another optimizer."
        )


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether it is known to give the same result on any slice of a parameter."""
    return _behaves_as(optimizer) in _ELEMENTWISE


def count_states(optimizer: optim.Optimizer) -> int:
    """How many tensors like each parameter it keeps. Two, unless its class is known."""

    def is_set(key: str) -> bool:
        return any(group.get(key) for group in optimizer.param_groups)

    counts: dict[type, int] = {
        **dict.fromkeys((Lion, optim.ASGD, optim.Adagrad), 1),
        optim.SGD: is_set("momentum"),
        optim.RMSprop: 1 + is_set("momentum") + is_set("centered"),
    }
    return counts.get(_behaves_as(optimizer), 2 + is_set("amsgrad"))


def known_coupling(optimizer: optim.Optimizer) -> bool | None:
    """Whether one parameter's update depends on others, or None if its class is not known."""
    module = _behaves_as(optimizer).__module__ + "."
    return next((couples for start, couples in _COUPLES.items() if module.startswith(start)), None)


def own_methods(optimizer: optim.Optimizer) -> Iterator[tuple[str, FunctionType]]:
    """Those of each of its classes but torch's base class."""
    for kind in type(optimizer).__mro__:
        if kind not in torch.optim.Optimizer.__mro__:
            yield from ((k, v) for k, v in vars(kind).items() if isinstance(v, FunctionType))


def names_used_by(function: FunctionType) -> set[str]:
    """Those of its own code, past any decorators."""
    return names_in(inspect.unwrap(function).__code__)


def names_in(code: CodeType) -> set[str]:
    """The attributes and global names that it uses."""
    nested = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


def _behaves_as(optimizer: optim.Optimizer) -> type:
    """Its class, or the base of one that only changes the constructor."""
    if replaced_step(optimizer):
        return object
    for kind in type(optimizer).__mro__:
        functions = (v for k, v in vars(kind).items() if k != "__init__" and inspect.isroutine(v))
        inherited = [inspect.unwrap(getattr(base, "step", repr)) for base in kind.__bases__]
        # torch gives each class a `step` of its own, which wraps the one that it inherits.
        if kind in _ELEMENTWISE or any(inspect.unwrap(f) not in inherited for f in functions):
            return kind
    return type(optimizer)
