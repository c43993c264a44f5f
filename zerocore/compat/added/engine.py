"""The engine's names."""

from typing import Any

from zerocore.engine.engine import Engine


class EngineNames(Engine):
    tput_timer = property(lambda self: self._reporter.throughput)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The model's `state_dict`, if need be without the parameters that need no gradient."""
        state = self.module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(prefix + name, None)
        return state
