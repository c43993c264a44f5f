"""A Hugging Face causal model's loss, without its logits.

Note [Deferred logits]
----------------------
When the model is called with labels, its head sees one token, and returns a tensor that only
remembers the hidden states. That also remembers element-wise steps, such as soft-capping. The loss
function then computes it tile by tile. Any other use computes all of it, so results never change.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from zerocore.errors import UsageError
from zerocore.log import warn_once
from zerocore.recompute.tiles import on_tiles
from zerocore.torch_internals import as_plain_tensors, tree_map_only, wrapper_tensor
from zerocore.zero.interception import member_name

_METADATA = {
    "__hash__", "__len__", "device", "dim", "dtype", "is_cuda", "is_floating_point", "ndim",
    "numel", "requires_grad", "shape", "size",
}  # fmt: skip
_ELEMENT_WISE = {
    "__mul__", "__rmul__", "__truediv__", "contiguous", "div", "float", "mul", "tanh", "to"
}  # fmt: skip
_STATE = "_zerocore_tiled_loss"


@dataclass
class _Recipe:
    head: nn.Module
    hidden: Tensor
    sample: Tensor  # The result for one token.
    autocast: torch.dtype | None
    versions: list[int]
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    whole: Tensor | None = field(default=None, init=False)

    def run(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, self.autocast, self.autocast is not None):
            logits = self.head(hidden)
            for step in self.steps:
                logits = step(logits)
        return logits

    def compute(self) -> Tensor:
        if self.whole is None:
            if self.versions != _versions(self.head):
                raise UsageError(
                    "With sequence_tile_size the logits are computed when they are first used, "
                    "and the weights have changed since forward. Use them before `step`."
                )
            with torch.set_grad_enabled(self.sample.requires_grad):
                self.whole = self.run(self.hidden)
        return self.whole


class _Logits(Tensor):
    """See Note [Deferred logits]."""

    recipe: _Recipe

    @classmethod
    def of(cls, recipe: _Recipe) -> "_Logits":
        sample = recipe.sample
        shape = *recipe.hidden.shape[:-1], sample.shape[-1]
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        logits = wrapper_tensor(cls, shape, strides, 0, sample.dtype, sample.device)
        logits.recipe = recipe
        with as_plain_tensors():
            if sample.requires_grad:
                logits.requires_grad_().register_hook(_refuse_gradient)
        return logits

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda each: each.recipe.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = member_name(func), kwargs or {}
        if name in _METADATA:
            with as_plain_tensors():
                return func(*args, **kwargs)
        others = args[1:]
        is_alone = args and not any(map(torch.is_tensor, (*others, *kwargs.values())))
        if name in _ELEMENT_WISE and is_alone and (old := args[0].recipe).whole is None:

            def step(logits: Tensor) -> Tensor:
                return func(logits, *others, **kwargs)

            return cls.of(replace(old, sample=step(old.sample), steps=(*old.steps, step)))
        return cls.__torch_dispatch__(func, types, args, kwargs)


@dataclass
class _TiledLoss:
    """Stands in for the model's `loss_function`. A copy of the model has one of its own."""

    usual: Callable[..., Tensor]
    tokens: int
    is_wanted: bool = False  # From the start of a forward with labels, until the head's call.
    hidden: Tensor | None = None  # During that call.

    def __call__(self, logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(logits, _Logits) or logits.recipe.whole is not None or len(args) > 1:
            return self.usual(logits, labels, *args, **kwargs)
        recipe, ignored = logits.recipe, kwargs.get("ignore_index", -100)
        if (targets := kwargs.get("shift_labels")) is None:
            targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignored)
        targets = targets.to(logits.device).reshape(1, -1)
        if (count := kwargs.get("num_items_in_batch")) is None:
            count = (targets != ignored).sum()

        def summed(hidden: Tensor, own: Tensor) -> Tensor:
            options = kwargs | {"shift_labels": own, "num_items_in_batch": 1}
            return self.usual(recipe.run(hidden), own, *args, **options)

        tensors = recipe.hidden.flatten(0, -2)[None], targets
        tiles = zip(*(each.split(self.tokens, 1) for each in tensors), strict=True)
        total = torch.stack(on_tiles(summed, tiles, recipe.head.parameters())).sum()
        return total / (count.to(total.device) if torch.is_tensor(count) else count)


def tile_loss(model: nn.Module, tokens: int, undo: ExitStack) -> bool:
    """Tile the loss of the causal model inside `model`. Returns whether there is one."""
    owner: Any = next(filter(_is_causal_model, model.modules()), None)
    if owner is None:
        return False
    head, had_own = owner.get_output_embeddings(), "_loss_function" in vars(owner)
    state = _TiledLoss(owner.loss_function, tokens)
    owner.loss_function = state
    undo.callback(_restore, owner, state, had_own)
    setattr(head, _STATE, state)
    undo.callback(delattr, head, _STATE)
    # PEFT calls the model's `forward` itself, which runs no hooks, so the outermost has them too.
    for module in dict.fromkeys([model, owner]):
        vars(module)[_STATE] = state
        undo.callback(vars(module).pop, _STATE)
        undo.enter_context(module.register_forward_pre_hook(_note_labels, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(_end_forward, always_call=True))
    undo.enter_context(head.register_forward_pre_hook(_keep_hidden, prepend=True))
    undo.enter_context(head.register_forward_hook(_defer))
    return True


def _restore(owner: Any, state: _TiledLoss, had_own: bool) -> None:
    if owner.loss_function is state:
        owner.loss_function = state.usual
        if not had_own:
            del vars(owner)["_loss_function"]


def _is_causal_model(module: Any) -> bool:
    if not hasattr(type(module), "loss_function") or module.get_output_embeddings() is None:
        return False
    return getattr(module.loss_function, "__name__", "") == "ForCausalLMLoss"


def _note_labels(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    vars(model)[_STATE].is_wanted = kwargs.get("labels") is not None


def _end_forward(model: nn.Module, args: Any, output: Any) -> None:
    state = vars(model)[_STATE]
    state.is_wanted, state.hidden = False, None
    logits = getattr(output, "logits", None)
    if isinstance(logits, _Logits) and logits.recipe.whole is not None:
        warn_once("The model reads all of its logits itself, so sequence_tile_size saves less.")


def _keep_hidden(head: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    state = vars(head)[_STATE]
    is_wanted, state.is_wanted = state.is_wanted, False
    if not is_wanted or len(args) != 1 or args[0].shape[:-1].numel() <= state.tokens:
        return None
    state.hidden = args[0]
    return (args[0][(slice(1),) * (args[0].ndim - 1)],)


def _defer(head: nn.Module, args: Any, sample: Tensor) -> Tensor | None:
    state = vars(head)[_STATE]
    if (hidden := state.hidden) is None:
        return None
    state.hidden, device = None, hidden.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return _Logits.of(_Recipe(head, hidden, sample, autocast, _versions(head)))


def _versions(head: nn.Module) -> list[int]:
    with as_plain_tensors():
        return [parameter._version for parameter in head.parameters()]


def _refuse_gradient(gradient: Tensor) -> None:
    raise UsageError(
        "An autograd Function has been given deferred logits, which cannot pass its gradient on. "
        "Pass it `logits.clone()`, or remove sequence_tile_size."
    )
