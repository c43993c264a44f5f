"""`engine.compile`."""

from typing import Any

from torch import nn

from zerocore.errors import UnsupportedError
from zerocore.zero.model import ShardedModel


class CompileMethods:
    """The part of `Engine` that hands the model to torch.compile."""

    module: nn.Module
    sharded: ShardedModel

    @property
    def is_compiled(self) -> bool:
        return self.module._compiled_call_impl is not None

    def compile(  # type: ignore[override]
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile the model in place, with `torch.compile(backend, **compile_kwargs)`.

        Gradients are reduced by hooks on the parameters, which stay outside the compiled graph.
        """
        if self.sharded.stage == 3:
            raise UnsupportedError(
                "engine.compile() cannot be used at stage 3, where weights are gathered and freed "
                "in the middle of forward. Use stage 0, 1 or 2, or leave the call out."
            )
        if schedule is not None or compiled_autograd_enabled:
            raise UnsupportedError(
                "engine.compile() supports neither DeepCompile's `schedule` nor compiled autograd. "
                "Leave those arguments out."
            )
        if not self.is_compiled:
            self.module.compile(**{"backend": backend, **(compile_kwargs or {})})
