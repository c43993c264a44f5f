"""The `optimizer` and `scheduler` sections: a class's name, and the arguments of known classes."""

import difflib
import importlib
import inspect
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ValidationInfo, field_serializer, field_validator
from pydantic_core import to_jsonable_python

from zerocore.config.keys import Section, Support, hint, needed, refusal, refused, works
from zerocore.config.values import (
    AnyCase,
    Betas,
    Count,
    Expects,
    Flag,
    Integer,
    Number,
    PerGroup,
    PositiveCount,
    Share,
    Text,
    unquote,
)

_KERNEL_CHOICE = "zerocore chooses the kernel."
_ParamsByType = dict[str, type[Section]]
_NewtonSchulz = Annotated[Literal["gram", "standard"], AnyCase, Expects('"gram" or "standard"')]
_WarmupType = Annotated[str, AnyCase, Expects('"log" or "linear"')]


class _OptimizerParams(Section):
    lr: Number = works(1e-3, "The learning rate.")
    weight_decay: Number = works(0.0, "The weight decay.")
    fused: Flag | None = hint(_KERNEL_CHOICE)
    foreach: Flag | None = hint(_KERNEL_CHOICE)
    set_grad_none: Flag | None = hint("The engine clears the gradients.")
    max_grad_norm: Number = refused("Optimizers do not clip. Set `gradient_clipping` instead.", 0)


class AdamParams(_OptimizerParams):
    betas: Betas = works((0.9, 0.999), "Decay rates of the two moments.")
    eps: Number = works(1e-8, "Added to the denominator.")
    adam_w_mode: Flag = works(True, "Decouple the weight decay; AdamW always does.", "adamw_mode")
    bias_correction: Flag = works(True, "Correct the moments for their start at zero.")
    torch_adam: Flag = works(False, "Take torch's defaults, such as AdamW's decay of 0.01.")
    amsgrad: Flag = works(False, "Divide by the largest second moment so far.")
    maximize: Flag = works(False, "Ascend the objective.")
    fp32_optimizer_states: Flag | None = hint("`bf16.bf16_optimizer_states` decides.")


class LionParams(_OptimizerParams):
    betas: Betas = works((0.9, 0.999), "The momentum's weight in the update, and its decay rate.")


class AdagradParams(_OptimizerParams):
    lr: Number = works(1e-2, "The learning rate.")
    eps: Number = works(1e-10, "Added to the denominator.")
    lr_decay: Number = works(0.0, "The rate at which the learning rate falls.")
    initial_accumulator_value: Number = works(0.0, "Where the sum of squares starts.")
    maximize: Flag = works(False, "Ascend the objective.")


class SgdParams(_OptimizerParams):
    momentum: Number = works(0.0, "The momentum's decay rate.")
    dampening: Number = works(0.0, "Share of the gradient kept out of the momentum.")
    nesterov: Flag = works(False, "Use Nesterov momentum.")
    maximize: Flag = works(False, "Ascend the objective.")


class LambParams(_OptimizerParams):
    betas: Betas = works((0.9, 0.999), "Decay rates of the two moments.")
    eps: Number = works(1e-8, "Added to the denominator.")
    eps_inside_sqrt: Flag = works(False, "Add `eps` before the square root.")
    bias_correction: Flag = works(True, "Correct the step size for the moments' start at zero.")
    max_coeff: Number = works(10.0, "Upper limit of the trust ratio.")
    min_coeff: Number = works(0.01, "Lower limit of the trust ratio.")


class MuonParams(_OptimizerParams):
    lr: Number = works(0.02, "The rate of both halves. Without it Adam's is 3e-4.")
    muon_lr: Number | None = works(None, "The matrices' rate, in place of `lr`.")
    adam_lr: Number | None = works(None, "The other parameters' rate, in place of `lr`.")
    momentum: Share = works(0.95, "The decay rate of the matrices' momentum.")
    ns_method: _NewtonSchulz = works("gram", "Whether to iterate on the smaller Gram matrix.")
    betas: Betas = works((0.9, 0.95), "Decay rates of Adam's two moments.")
    eps: Number = works(1e-10, "Added to Adam's denominator.")
    adam_w_mode: Flag = works(True, "Decouple Adam's weight decay.")
    torch_adam: Flag | None = hint(_KERNEL_CHOICE)
    per_head_muon: Flag = refused("Muon orthogonalises whole matrices. Remove the key.")


class _ScheduleParams(Section):
    last_batch_iteration: Integer = works(-1, "The index of the last step taken, to resume.")


class _WarmupParams(_ScheduleParams):
    warmup_num_steps: Count = works(1000, "Length of the warm-up; at least 2 is used.")
    warmup_type: _WarmupType = works("log", 'Shape of the warm-up. Any other word means "log".')


class WarmupLRParams(_WarmupParams):
    warmup_min_lr: PerGroup = works(0.0, "The first learning rate.")
    warmup_max_lr: PerGroup | None = works(None, "The peak; by default the optimizer's rate.")


class WarmupDecayLRParams(_WarmupParams):
    total_num_steps: PositiveCount | None = needed("Steps until the linear decay ends.")
    warmup_min_lr: PerGroup = works(0.0, "The first and the last learning rate.")
    warmup_max_lr: PerGroup = works(1e-3, "The peak.")


class WarmupCosineLRParams(_WarmupParams):
    total_num_steps: PositiveCount | None = needed("Steps until the cosine decay ends.")
    warmup_min_ratio: Number = works(0.0, "The start, as a share of the optimizer's rate.")
    cos_min_ratio: Number = works(1e-4, "The end, as a share of the optimizer's rate.")


class LRRangeTestParams(_ScheduleParams):
    lr_range_test_min_lr: PerGroup = works(1e-3, "The first learning rate.")
    lr_range_test_step_size: PositiveCount = works(2000, "Steps in an interval.")
    lr_range_test_step_rate: Number = works(1.0, "Growth per interval, in first learning rates.")
    lr_range_test_staircase: Flag = works(False, "Grow only at the end of each interval.")


class OneCycleParams(_ScheduleParams):
    cycle_min_lr: PerGroup | None = needed("The rate at both ends of the cycle.")
    cycle_max_lr: PerGroup | None = needed("The rate at the peak.")
    cycle_first_step_size: PositiveCount = works(2000, "Steps up.")
    cycle_second_step_size: Count | None = works(None, "Steps down; by default as many as up.")
    cycle_first_stair_count: Count = works(0, "Stairs on the way up; 0 is a ramp.")
    cycle_second_stair_count: Count | None = works(None, "Stairs down; by default as many as up.")
    decay_step_size: Count = works(0, "Steps per interval of decay after the cycle; 0 is none.")
    decay_lr_rate: Number = works(0.0, "Growth of the rate's divisor per interval.")
    cycle_momentum: Flag = works(True, "Cycle the first beta against the rate.")
    cycle_min_mom: Share = works(0.8, "The first beta at the peak.")
    cycle_max_mom: Share = works(0.9, "The first beta at the end of the cycle.")
    decay_mom_rate: Number = works(0.0, "Growth of the first beta per interval.")


class BuilderConfig(Section):
    """Names a class to build. `params` holds only the arguments that were given and take effect."""

    known_types: ClassVar[_ParamsByType]
    torch_module: ClassVar[str]
    torch_base_class: ClassVar[str]

    type: Text = works(..., "The name of the class, in any letter case.")
    params: Annotated[dict[str, Any], Expects("a section")] = works({}, "Its arguments.")

    @classmethod
    def torch_types(cls) -> list[str]:
        module = importlib.import_module(cls.torch_module)
        base = getattr(module, cls.torch_base_class)
        return [
            name
            for name, member in vars(module).items()
            if base in getattr(member, "__mro__", ())[1:] and not name.startswith("_")
        ]

    @classmethod
    def canonical_type(cls, name: str) -> str | None:
        """The class's own spelling of `name`, or None where there is no such class."""
        # Looking among our own first spares most configs the import of torch.
        return _match(name, list(cls.known_types)) or _match(name, cls.torch_types())

    @classmethod
    def subsection(cls, name: str, given: Mapping[str, Any]) -> Any:
        known_type = _match(str(given.get("type")), list(cls.known_types))
        return cls.known_types[known_type] if known_type and name == "params" else None

    def obstacles(self) -> dict[str, str]:
        """Why the class cannot be built, by key.

        Loading does not raise for these: an object passed to `initialize` overrides the section,
        and `zero.Init` reads the config before its "auto" values are filled in.
        """
        if self.canonical_type(self.type) is None:
            nearest = difflib.get_close_matches(self.type, [*self.known_types, *self.torch_types()])
            guess = f"Did you mean {nearest[0]}? " if nearest else ""
            choices = f"Use {', '.join(self.known_types)} or a class in {self.torch_module}."
            return {"type": f"No class has that name. {guess}{choices}"}
        arguments = self._arguments()
        unknown = f"{self.type} has no such argument. It takes {', '.join(arguments)}."
        missing = f'{self.type} has no default for it. Give it a value other than "auto".'
        obstacles = {name: unknown for name in self.params if name not in arguments}
        for name, is_needed in arguments.items():
            if is_needed and name not in self.params:
                obstacles[name] = missing
        return {f"params.{name}": text for name, text in obstacles.items()}

    def _arguments(self) -> dict[str, bool]:
        """The class's arguments after the parameters or the optimizer, and which are needed."""
        if model := self.known_types.get(self.type):
            return {name: model.key(name).needed for name in model.model_fields}
        torch_class = getattr(importlib.import_module(self.torch_module), self.type)
        _, *arguments = inspect.signature(torch_class).parameters.values()
        return {argument.name: argument.default is argument.empty for argument in arguments}

    @field_serializer("params", when_used="json")
    def _params_as_json(self, params: dict[str, Any]) -> Any:
        # A dict config may hold a function, whose address differs from rank to rank.
        return to_jsonable_python(params, fallback=lambda value: type(value).__name__)

    @field_validator("type")
    @classmethod
    def _spell_type(cls, name: str) -> str:
        # An unknown name stands, since an object passed to `initialize` may override it.
        return cls.canonical_type(name) or name

    @field_validator("params")
    @classmethod
    def _check_params(cls, params: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        model = cls.subsection("params", info.data)
        if model is None:
            return {name: unquote(params[name]) for name in sorted(params)}
        checked = model.model_validate(params).model_dump(exclude_unset=True)
        return {name: checked[name] for name in checked if model.key(name).support is Support.WORKS}


def _match(name: str, candidates: list[str]) -> str | None:
    return {candidate.lower(): candidate for candidate in candidates}.get(name.strip().lower())


class OptimizerConfig(BuilderConfig):
    known_types: ClassVar[_ParamsByType] = {
        "Adam": AdamParams,
        "AdamW": AdamParams,
        "Lion": LionParams,
        "Adagrad": AdagradParams,
        "SGD": SgdParams,
        "Lamb": LambParams,
        "Muon": MuonParams,
    }
    torch_module: ClassVar[str] = "torch.optim"
    torch_base_class: ClassVar[str] = "Optimizer"

    legacy_fusion: Flag | None = hint(_KERNEL_CHOICE)

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_types(cls, name: Any) -> Any:
        if _match(str(name), ["OneBitAdam", "ZeroOneAdam", "OneBitLamb"]):
            raise refusal('1-bit Adam and 1-bit Lamb are not supported. Use "Adam" or "Lamb".')
        if _match(str(name), ["MuAdam", "MuAdamW", "MuSGD"]):
            raise refusal("Build mup's optimizer yourself, and pass it to `initialize`.")
        return name


class SchedulerConfig(BuilderConfig):
    known_types: ClassVar[_ParamsByType] = {
        "WarmupLR": WarmupLRParams,
        "WarmupDecayLR": WarmupDecayLRParams,
        "WarmupCosineLR": WarmupCosineLRParams,
        "LRRangeTest": LRRangeTestParams,
        "OneCycle": OneCycleParams,
    }
    torch_module: ClassVar[str] = "torch.optim.lr_scheduler"
    torch_base_class: ClassVar[str] = "LRScheduler"
