"""A model on some ranks, and its peak memory under any config."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from zerocore.config import BatchSizes, Config
from zerocore.memory.breakdown import Breakdown
from zerocore.memory.buffers import DISTINCT_MICRO_BATCHES, Held, play_window
from zerocore.memory.model_state import ModelState, plan_model_state
from zerocore.memory.models import Input
from zerocore.memory.optimizers import Trial
from zerocore.memory.parallel import own_tokens
from zerocore.memory.tracing import Event, Kind, Loss, Mark, Trace, trace
from zerocore.zero.store import Tier

# A trace at this many times the config's micro-batch shows what each further sample costs.
_FAR_BATCH_FACTOR = 64


@dataclass(frozen=True)
class Peak:
    """The most that is held at any moment of a step."""

    device: Breakdown
    host: Breakdown  # Of all the ranks of one host.
    disk: Breakdown  # The same.
    phase: str | None = None  # Where the device's peak falls; None without a trace.


class Job:
    """Remembers its traces, which take seconds each, so that comparing configs is quick."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[Input],
        loss: Loss | None,
        micro_batch: int,
        ranks: int,
        ranks_per_host: int,
        on_gpu: bool,
        trial: Trial,
    ) -> None:
        self.trial = trial
        self.model, self.inputs, self.loss, self.micro_batch = model, inputs, loss, micro_batch
        self.ranks, self.ranks_per_host, self.on_gpu = ranks, ranks_per_host, on_gpu
        self._traces: dict[Hashable, Trace] = {}
        self._states: dict[Hashable, ModelState] = {}
        self._windows: dict[Hashable, np.ndarray] = {}

    def state(self, config: Config) -> ModelState:
        key = (config.zero_optimization, config.data_types, config.sequence_parallel_size)
        if key not in self._states:
            place = self.ranks, self.on_gpu, self._shares_memory(config)
            self._states[key] = plan_model_state(self.model, config, self.trial, *place)
        return self._states[key]

    def floor(self, config: Config) -> Peak:
        """Model state alone, which needs no trace."""
        state = self.state(config)
        return Peak(
            state.device, state.host * self.ranks_per_host, state.disk * self.ranks_per_host
        )

    def peak(self, config: Config, batch: BatchSizes) -> Peak:
        """Model state, with the engine's buffers and the activations at their worst moment."""
        traced, state = self.trace(config, batch.micro), self.state(config)
        window = self._window(config, traced, min(batch.accumulation_steps, DISTINCT_MICRO_BATCHES))
        model = np.broadcast_to(traced.sizes, window.shape)

        on_device = model[..., : Kind.ON_HOST].sum(-1) + window[..., : Held.ON_HOST].sum(-1)
        worst = np.unravel_index(on_device.argmax(), on_device.shape)
        device = Breakdown(
            gradients=int(model[worst][Kind.GRADIENTS] + window[worst][Held.GRADIENTS]),
            buffers=int(window[worst][Held.BUFFERS]),
            activations=int(model[worst][Kind.ACTIVATIONS]),
        )
        phase = "forward" if worst[1] < traced.marks.index(Mark(Event.BACKWARD)) else "backward"

        on_host = model[..., Kind.ON_HOST] + window[..., Held.ON_HOST]
        worst = np.unravel_index(on_host.argmax(), on_host.shape)
        host = Breakdown(
            buffers=int(window[worst][Held.ON_HOST]), activations=int(model[worst][Kind.ON_HOST])
        )
        update = Breakdown(buffers=state.update_bytes)
        if state.optimizer_tier is not Tier.DEVICE:
            host = max(host, update, key=lambda each: each.total)
        elif update.total > device.total:
            device, phase = update, "the update"
        host, disk = (each * self.ranks_per_host for each in (state.host + host, state.disk))
        return Peak(state.device + device, host, disk, phase)

    def trace(self, config: Config, micro_batch: int) -> Trace:
        """The trace at the config's own micro-batch, or one interpolated between two traces."""
        if config.sequence_tile_size:  # The number of tiles, and so the marks, follow the size.
            return self._tiled_trace(config, micro_batch)
        near = self._exact_trace(config, self.micro_batch)
        if micro_batch == self.micro_batch:
            return near
        sizes = [self.micro_batch * _FAR_BATCH_FACTOR]
        if micro_batch < self.micro_batch:
            sizes = [1, 2]  # BatchNorm may refuse a single sample.
        for size in sizes:
            try:
                other = self._exact_trace(config, size)
            except Exception:  # The model is tied to a batch size, or to a range of them.
                continue
            if other.marks == near.marks and size != self.micro_batch:
                share = (micro_batch - self.micro_batch) / (size - self.micro_batch)
                return replace(near, sizes=near.sizes + share * (other.sizes - near.sizes))
        return replace(near, sizes=near.sizes * max(1, micro_batch / self.micro_batch))

    def _tiled_trace(self, config: Config, size: int) -> Trace:
        """Above the config's micro-batch this is an upper bound, since tiles do not grow."""
        traced = self._exact_trace(config, min(size, self.micro_batch))
        return replace(traced, sizes=traced.sizes * max(1, size / self.micro_batch))

    def _exact_trace(self, config: Config, size: int) -> Trace:
        key = (_trace_key(config), size)
        if key not in self._traces:
            inputs = own_tokens(self.inputs, config.sequence_parallel_size)
            self._traces[key] = trace(self.model, inputs, size, config, self.on_gpu, self.loss)
        return self._traces[key]

    def _shares_memory(self, config: Config) -> bool:
        return config.same_host_transport and self.ranks == self.ranks_per_host and not self.on_gpu

    def _window(self, config: Config, traced: Trace, steps: int) -> np.ndarray:
        key = (config.zero_optimization, _trace_key(config), tuple(traced.marks), steps)
        if key not in self._windows:
            state, shares_memory = self.state(config), self._shares_memory(config)
            self._windows[key] = play_window(traced.marks, state, config, steps, shares_memory)
        return self._windows[key]


def _trace_key(config: Config) -> Hashable:
    return config.activation_checkpointing, config.sequence_tile_size, config.sequence_parallel_size
