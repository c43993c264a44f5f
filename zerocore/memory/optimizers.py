"""How much state an optimizer keeps, from one step on a small matrix."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from zerocore.config import Config
from zerocore.errors import UsageError
from zerocore.optim.building import choose_optimizer
from zerocore.torch_internals import inner_tensors, tree_leaves

#: One of Trainer's names for `--optim`, "module:Class", or a function of the parameters.
OptimizerSource = str | Callable[[Any], torch.optim.Optimizer]

_TRAINER_NAMES = {
    "adafactor": "transformers.optimization:Adafactor",
    "adagrad": "torch.optim:Adagrad",
    "adamw_8bit": "bitsandbytes.optim:AdamW8bit",
    "adamw_bnb_8bit": "bitsandbytes.optim:AdamW8bit",
    "adamw_torch": "torch.optim:AdamW",
    "adamw_torch_4bit": "torchao.optim:AdamW4bit",
    "adamw_torch_8bit": "torchao.optim:AdamW8bit",
    "adamw_torch_fused": "torch.optim:AdamW",
    "paged_adamw_8bit": "bitsandbytes.optim:AdamW8bit",
    "schedule_free_adamw": "schedulefree:AdamWScheduleFree",
    "sgd": "torch.optim:SGD",
}
_WIDTH = 512  # Some optimizers quantize or factor only larger tensors.


class Trial(NamedTuple):
    """An optimizer that has stepped once."""

    optimizer: torch.optim.Optimizer
    bytes_per_element: float  # Of its state, for fp32 weights.


def try_optimizer(source: OptimizerSource | None, config: Config) -> Trial:
    """That of `source`, else the config's, else Adam."""
    sample = nn.Linear(_WIDTH, _WIDTH, bias=False, device="meta").to_empty(device="cpu")
    weight = nn.init.ones_(sample.weight)
    weight.grad = torch.ones_like(weight)
    optimizer = choose_optimizer(_resolve(source), sample, None, config)
    optimizer = optimizer or torch.optim.Adam([weight])
    if "bias_correction" in optimizer.defaults:  # Only the fused step can do without.
        optimizer.param_groups[0]["bias_correction"] = True
    getattr(optimizer, "train", lambda: None)()
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    values = filter(torch.is_tensor, tree_leaves(optimizer.state[weight]))
    size = sum(each.nbytes for value in values for each in inner_tensors(value) if each.ndim)
    return Trial(optimizer, size / weight.numel())


def _resolve(source: OptimizerSource | None) -> Any:
    if not isinstance(source, str):
        return source
    if source not in _TRAINER_NAMES and ":" not in source:
        raise UsageError(
            f"The optimizer {source!r} is not known. Write `module:Class`, or one of "
            f"{', '.join(_TRAINER_NAMES)}."
        )
    try:
        return pkgutil.resolve_name(_TRAINER_NAMES.get(source, source))
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"The optimizer {source} cannot be imported: {error}.") from error
