"""A model as LoRA and QLoRA train it, without its elements."""

import copy
import importlib
from typing import Any

import torch
from torch import nn

from zerocore.errors import UsageError
from zerocore.zero.stage3.sharded_param import full_shape

_ELEMENTS_PER_SCALE = 64  # In bitsandbytes' 4-bit formats. Each rank has all the fp32 scales.


def with_adapters(model: nn.Module, rank: int | None, four_bits: bool) -> nn.Module:
    """A frozen copy with PEFT's adapters on every linear layer but the head."""
    if rank is None:
        if four_bits:
            raise UsageError("4-bit weights cannot be trained. Give the rank of the LoRA adapters.")
        return model
    if rank < 1:
        raise UsageError(f"The LoRA rank is {rank}. Use 1 or more.")
    try:
        peft = importlib.import_module("peft")
    except ImportError:
        raise UsageError("Planning LoRA needs peft. Install it.") from None
    on_meta = {
        id(each): nn.Parameter(torch.empty(full_shape(each), dtype=each.dtype, device="meta"))
        for each in model.parameters()
        if each.is_floating_point()
    }
    model = copy.deepcopy(model, on_meta)
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(r=rank, target_modules="all-linear"), model)
    except ValueError as error:
        raise UsageError(f"{type(model).__name__} cannot take LoRA adapters: {error}") from error
    for module in list(model.modules()) if four_bits else ():
        if isinstance(module, peft.tuners.lora.Linear):
            module.base_layer = _FourBitLinear(module.base_layer, module.out_features)
    return model


class _FourBitLinear(nn.Module):
    def __init__(self, linear: Any, out_features: int) -> None:
        super().__init__()
        numel, self.out_features = linear.weight.numel(), out_features
        packed = torch.empty((numel + 1) // 2, dtype=torch.uint8, device="meta")
        self.weight, self.bias = nn.Parameter(packed, requires_grad=False), linear.bias
        self.register_buffer("scales", torch.empty(numel // _ELEMENTS_PER_SCALE, device="meta"))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        product = _Dequantizing.apply(x, self.weight, self.out_features)
        return product if self.bias is None else product.add_(self.bias)


class _Dequantizing(torch.autograd.Function):
    """It expands the weight in each pass, and saves only the packed one."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, packed: torch.Tensor, out_features: int) -> Any:
        ctx.save_for_backward(packed)
        ctx.shape = out_features, x.shape[-1]
        return x @ packed.new_empty(ctx.shape, dtype=x.dtype).T

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (packed,), (gradient,) = ctx.saved_tensors, gradients
        return gradient @ packed.new_empty(ctx.shape, dtype=gradient.dtype), None, None
