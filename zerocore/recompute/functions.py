"""The functions of `zerocore.checkpointing`, and the random streams that they replay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint

from zerocore.accelerator import get_accelerator
from zerocore.config import load_config
from zerocore.errors import UsageError
from zerocore.log import warn_once
from zerocore.parallel.mesh import tensor_parallel_rank
from zerocore.recompute.replay import Replayer, copy_to_host, unpack_from_host
from zerocore.torch_internals import tree_flatten, tree_unflatten

_MODEL_PARALLEL_STREAM = "model-parallel-rng"
_MODEL_PARALLEL_SEED_OFFSET = 2718  # Megatron's, so that a seed gives the same dropout masks.


@dataclass
class _Settings:
    is_configured: bool = False
    mpu: Any = None
    on_host: bool = False


class RandomStreams:
    """Named random states of the device, for dropout that must differ between ranks."""

    def __init__(self) -> None:
        self._states: dict[str, torch.Tensor] = {}

    def reset(self) -> None:
        self._states = {}

    def get_states(self) -> dict[str, torch.Tensor]:
        return dict(self._states)

    def set_states(self, states: dict[str, torch.Tensor]) -> None:
        self._states = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Start a stream from `seed`."""
        if name in self._states:
            raise UsageError(f"The random stream {name!r} exists. Use another name, or reset().")
        self._states[name] = get_accelerator().get_rng_state()
        with self.fork(name):
            get_accelerator().manual_seed(seed)

    @contextmanager
    def fork(self, name: str = _MODEL_PARALLEL_STREAM) -> Iterator[None]:
        """A block that draws from the named stream, and leaves the usual one where it was."""
        if name not in self._states:
            raise UsageError(
                f"There is no random stream {name!r}. Call model_parallel_cuda_manual_seed, or "
                "add(name, seed), first."
            )
        accelerator = get_accelerator()
        usual = accelerator.get_rng_state()
        accelerator.set_rng_state(self._states[name])
        try:
            yield
        finally:
            self._states[name] = accelerator.get_rng_state()
            accelerator.set_rng_state(usual)


_settings = _Settings()
_streams = RandomStreams()


def configure(
    mpu_: Any,
    deepspeed_config: Any = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """Set up this module's functions from a config, which the later arguments override.

    Only `checkpoint_in_cpu` changes what they do: each rank keeps its saved inputs whole, in
    their own storage, and streams order the work.
    """
    if checkpoint_in_cpu is None and deepspeed_config is not None:
        checkpoint_in_cpu = load_config(deepspeed_config).activation_checkpointing.cpu_checkpointing
    if partition_activations and mpu_ is not None:
        warn_once("partition_activations has no effect: each rank keeps its saved inputs whole.")
    if profile:
        warn_once("profile has no effect. Use `torch.profiler` to time recomputation.")
    _settings.is_configured, _settings.mpu, _settings.on_host = True, mpu_, bool(checkpoint_in_cpu)


def is_configured() -> bool:
    """Whether `configure` has been called."""
    return _settings.is_configured


def reset() -> None:
    """Scripts call this between passes to free buffers. Saved inputs go with their graph here."""


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` without a graph, and again in backward. A lone result is unwrapped."""
    leaves, structure = tree_flatten((args, kwargs))
    if not any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in leaves):
        # A reentrant checkpoint would cut the function's parameters off from their gradients.
        return _unwrapped(non_reentrant_checkpoint(function, *args, **kwargs))

    repeatable = _with_same_streams(function)
    result_structure: Any = None

    def run(*flat: Any) -> tuple[Any, ...]:
        nonlocal result_structure
        own_args, own_kwargs = tree_unflatten(flat, structure)
        results, result_structure = tree_flatten(repeatable(*own_args, **own_kwargs))
        if torch.is_grad_enabled():
            return tuple(results)
        # Autograd takes over the objects that it is given. A table that outlives this call would
        # then lead the second call's backward here again.
        return tuple(each.detach() if torch.is_tensor(each) else each for each in results)

    saving = torch.autograd.graph.saved_tensors_hooks(_pack_on_host, unpack_from_host)
    with saving if _settings.on_host else nullcontext():
        results = torch.utils.checkpoint.checkpoint(run, *leaves, use_reentrant=True)
    return _unwrapped(tree_unflatten(results, result_structure))


def non_reentrant_checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with a graph that keeps no activations. It suits `torch.autograd.grad`."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    module = function if isinstance(function, torch.nn.Module) else None
    name = getattr(function, "__qualname__", type(function).__name__)
    return Replayer(name, module, _settings.on_host)(_with_same_streams(function), *args, **kwargs)


def get_cuda_rng_tracker() -> RandomStreams:
    """The named random streams, which both kinds of checkpoint replay."""
    return _streams


def model_parallel_cuda_manual_seed(seed: int) -> None:
    """Seed the device, and start a stream that differs between model-parallel ranks."""
    rank = tensor_parallel_rank(_settings.mpu)
    get_accelerator().manual_seed(seed)
    _streams.reset()
    _streams.add(_MODEL_PARALLEL_STREAM, seed + _MODEL_PARALLEL_SEED_OFFSET + rank)


def _with_same_streams(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, drawing on later calls the random numbers that it drew on the first."""
    at_first_call: list[dict[str, torch.Tensor]] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        current = _streams.get_states()
        if not at_first_call:
            at_first_call.append(current)
            return function(*args, **kwargs)
        _streams.set_states(at_first_call[0])
        try:
            return function(*args, **kwargs)
        finally:
            _streams.set_states(current)

    return call


def _pack_on_host(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.device]:
    return copy_to_host(tensor), tensor.device


def _unwrapped(result: Any) -> Any:
    if type(result) in (tuple, list):
        return result[0] if len(result) == 1 else tuple(result)
    return result
