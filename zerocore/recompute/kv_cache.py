"""Hugging Face's KV cache, which gets in the way of recomputing or compiling a block."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from zerocore.torch_internals import never_a_graph


@never_a_graph()
def is_cache(value: object) -> bool:
    """Whether it is one of transformers' caches, or a layer of one."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


class CacheSwitch:
    """Turns a Hugging Face model's default KV cache off while it trains.

    The cache would keep two activations for each block. One that the caller asks for still works.
    """

    def __init__(self, model: nn.Module) -> None:
        configs = (vars(module).get("config") for module in model.modules())
        with_cache: dict[int, Any] = {id(c): c for c in configs if hasattr(c, "use_cache")}
        self._configs = list(with_cache.values())
        self._switched: list[Any] = []

    def attach(self, model: nn.Module) -> list[RemovableHandle]:
        if not self._configs:
            return []
        return [
            model.register_forward_pre_hook(self._switch_off),
            model.register_forward_hook(self._switch_back, always_call=True),
        ]

    def _switch_off(self, model: nn.Module, args: Any) -> None:
        if model.training and torch.is_grad_enabled():
            self._switched += [config for config in self._configs if config.use_cache]
            for config in self._switched:
                config.use_cache = False

    def _switch_back(self, model: nn.Module, args: Any, output: Any) -> None:
        while self._switched:
            self._switched.pop().use_cache = True
