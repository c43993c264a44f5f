"""`engine.compile`: which modules go to `torch.compile`, and when.

It compiles block by block. One graph for the whole model would hand over all gradients together,
so that no reduce-scatter overlapped backward, and at stage 3 it would need all weights at once.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zerocore.errors import UnsupportedError
from zerocore.recompute.blocks import saving_compiled_inputs
from zerocore.recompute.kv_cache import CacheSwitch, is_cache
from zerocore.torch_internals import (
    call_override,
    call_with_hooks,
    is_compile_wrapper,
    never_a_graph,
    set_call_override,
    side_effects_in_checkpoints,
)
from zerocore.zero.blocks import composite_blocks
from zerocore.zero.model import ShardedModel


class Compilation:
    """Keeps a model's blocks compiled, from `start` on."""

    def __init__(self, sharded: ShardedModel) -> None:
        self._options: dict[str, Any] | None = None  # For `torch.compile`.
        self._sharded = sharded
        self._hooks = sharded.on_close.enter_context(ExitStack())
        sharded.on_rebuild.append(self._apply)
        if sharded.config.compile.deepcompile:
            self.start({"backend": "inductor"})

    @property
    def is_on(self) -> bool:
        """Whether `start` has been called, or the script has compiled the whole model."""
        return self._options is not None or call_override(self._sharded.module) is not None

    def start(self, options: dict[str, Any]) -> None:
        """Compile the blocks, and any that a rebuild adds. The latest options count."""
        is_sharded = any(bucket.plan.sharding.reshards for bucket in self._sharded.buckets)
        if options.get("fullgraph") and is_sharded and not composite_blocks(self._sharded.module):
            raise UnsupportedError(
                "fullgraph=True needs blocks at stage 3, since weights are unsharded between "
                "graphs, and this model has none. Leave fullgraph out, or put the model's "
                "repeated parts in an nn.ModuleList."
            )
        self._options = options
        self._apply()

    def _apply(self) -> None:
        model = self._sharded.module
        if self._options is None or _is_compiled_by_script(model):
            return
        self._sharded.param_all_gather.wait()  # It may have wrapped the blocks' calls.
        blocks = composite_blocks(model).values()
        set_call_override(model, None)  # It may have had no blocks before.
        for module in blocks or [model]:
            if not _is_compiled_by_script(module):
                set_call_override(module, _CompiledCall(module, self._options))
        self._hooks.close()
        for handle in CacheSwitch(model).attach(model) if blocks else ():
            self._hooks.enter_context(handle)


class _CompiledCall:
    """What `Module.compile` would set, but it leaves a call with a KV cache uncompiled.

    Each block reads another layer of the cache, so each would need graphs of its own.
    """

    def __init__(self, module: nn.Module, options: dict[str, Any]) -> None:
        self._module = module
        self._compiled = torch.compile(call_with_hooks(module), **options)

    @never_a_graph(callees_too=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = (*args, *kwargs.values())
        if any(map(is_cache, inputs)):
            return call_with_hooks(self._module)(*args, **kwargs)
        # Hugging Face's layers set a global, which would leave a checkpointed one uncompiled.
        with saving_compiled_inputs(self._module, inputs), side_effects_in_checkpoints():
            return self._compiled(*args, **kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # A copy of the module is not compiled, as with `Module.compile`.


def _is_compiled_by_script(module: nn.Module) -> bool:
    return is_compile_wrapper(module) or not isinstance(call_override(module), _CompiledCall | None)
