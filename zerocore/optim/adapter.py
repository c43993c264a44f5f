"""Running any `torch.optim` optimizer on this rank's fragments."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import optim

from zerocore.accelerator import get_accelerator
from zerocore.errors import UnsupportedError
from zerocore.op_builder import ops_for
from zerocore.op_builder.split_master import follow_edits
from zerocore.optim.lion import Lion
from zerocore.torch_internals import drop_step_hooks
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import ShardOptimizer
from zerocore.zero.params import Fragment
from zerocore.zero.store import MASTER, PARAM_COPY

_ELEMENTWISE = (
    Lion,
    *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)


class TorchAdapter(ShardOptimizer):
    """Lends the fragments to the optimizer for the length of its own `step`.

    An element-wise optimizer gets flat fragments. Any other gets whole tensors in their own shape,
    which only stage 0, or a single rank, has.
    """

    def __init__(self, source: optim.Optimizer, model: ShardedModel) -> None:
        super().__init__(source, model)
        self._is_elementwise = type(source) in _ELEMENTWISE or _acts_elementwise(source)

    @staticmethod
    def check(source: optim.Optimizer, shards_state: bool) -> None:
        """Refuse an optimizer that cannot run on fragments, before the model is touched."""
        name = type(source).__name__
        closure = inspect.signature(type(source).step).parameters.get("closure")
        if isinstance(source, optim.SparseAdam):
            raise UnsupportedError("Gradients are made dense. Use Adam in place of SparseAdam.")
        if closure is not None and closure.default is closure.empty:
            raise UnsupportedError(
                f"{name} needs a closure, which engine.step() does not have. Use another optimizer."
            )
        if shards_state and type(source) not in _ELEMENTWISE and not _acts_elementwise(source):
            raise UnsupportedError(
                f"{name} needs whole tensors: it gave another result on a slice of one. Stages 1 "
                "to 3 give each rank a slice. Use zero_optimization.stage 0, or an element-wise "
                "optimizer such as AdamW."
            )

    def update(self, multiplier: float) -> None:
        by_group = [fragments for _, fragments in self.by_group(self.model.used_fragments())]
        everything = [fragment for fragments in by_group for fragment in fragments]
        if not everything:
            return
        gradients = [fragment.grad.to(fragment.master.dtype) for fragment in everything]
        if multiplier != 1:
            ops_for(gradients[0].device).scale(gradients, multiplier)

        stores = (bucket.store for bucket in self.model.trained_buckets if bucket.grad_shard.used)
        with_masters = [store for store in stores if MASTER in store.declared]
        for store in with_masters:
            follow_edits(store[MASTER], store.shard(PARAM_COPY))
        stand_ins, states = {}, {}
        for fragment, gradient in zip(everything, gradients, strict=True):
            stand_ins[fragment] = stand_in = self._shaped(fragment, fragment.master)
            stand_in.grad = self._shaped(fragment, gradient)
            states[stand_in] = self._lend_state(fragment)
        with _lent(self.source, [[stand_ins[p] for p in each] for each in by_group], states):
            self.source.step()
            for fragment, stand_in in stand_ins.items():
                self._take_back(fragment, stand_in, self.source.state[stand_in])
        for store in with_masters:
            store.shard(PARAM_COPY).copy_(store[MASTER])

    def _shaped(self, fragment: Fragment, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach() if self._is_elementwise else fragment.info.unflatten(flat)

    def _lend_state(self, fragment: Fragment) -> dict[str, Any]:
        if not fragment.state and isinstance(self.source, optim.Adagrad):
            # Some versions of torch make this state only in the constructor.
            start = self.source.defaults["initial_accumulator_value"]
            return {"step": torch.tensor(0.0), "sum": torch.full_like(fragment.master, start)}
        if isinstance(self.source, optim.Adam) and isinstance(fragment.state.get("step"), int):
            fragment.state["step"] = torch.tensor(float(fragment.state["step"]))  # From ShardAdam.
        return {
            key: self._shaped(fragment, value) if fragment.is_per_element(value) else value
            for key, value in fragment.state.items()
        }

    def _take_back(self, fragment: Fragment, stand_in: torch.Tensor, state: dict[str, Any]) -> None:
        if stand_in.data_ptr() != fragment.master.data_ptr():  # The optimizer has set `.data`.
            fragment.master.copy_(fragment.info.flatten(stand_in))
        for key, value in state.items():
            is_shaped = torch.is_tensor(value) and value.shape == stand_in.shape and key != "step"
            fragment.state[key] = fragment.info.flatten(value) if is_shaped else value


@contextmanager
def _lent(
    optimizer: optim.Optimizer,
    tensors_by_group: Sequence[list[torch.Tensor]],
    states: dict[torch.Tensor, dict[str, Any]],
) -> Iterator[None]:
    own_tensors, own_state = [group["params"] for group in optimizer.param_groups], optimizer.state
    for group, tensors in zip(optimizer.param_groups, tensors_by_group, strict=True):
        group["params"] = tensors
    optimizer.state = defaultdict(dict, states)
    try:
        yield
    finally:
        optimizer.state = own_state
        for group, tensors in zip(optimizer.param_groups, own_tensors, strict=True):
            group["params"] = tensors


def _acts_elementwise(optimizer: optim.Optimizer) -> bool:
    """Try a copy of the optimizer on a matrix, and three more on a slice of it each."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        values = torch.randn(4, 48, generator=generator) * torch.linspace(0.1, 3, 48)
    start, *gradients = values.to(get_accelerator().device())

    def change(group: dict[str, Any], part: slice, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = start[part].clone().view(shape)
        trial = object.__new__(type(optimizer))
        vars(trial).update(vars(optimizer), state=defaultdict(dict))
        drop_step_hooks(trial)
        settings = copy.deepcopy({key: group[key] for key in group if key != "params"})
        if settings.get("lr") is not None:  # A warm-up may have set it to 0.
            settings["lr"] = 0.1
        trial.param_groups = [{**settings, "params": [tensor]}]
        for gradient in gradients:
            tensor.grad = gradient[part].clone().view(shape)
            type(optimizer).step(trial)
        return tensor.flatten() - start[part]

    try:
        for group in optimizer.param_groups:
            whole = change(group, slice(48), (6, 8))
            parts = slice(0, 11), slice(11, 11), slice(11, 48)
            sliced = torch.cat([change(group, part, start[part].shape) for part in parts])
            if not whole.any() or not torch.allclose(whole, sliced, rtol=1e-4, atol=1e-6):
                return False
    except Exception:  # Whatever cannot take a flat tensor needs whole ones.
        return False
    return True
