"""The training loop's verbs. The engine wires the parts together, and computes nothing itself."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.checkpoint.engine_methods import CheckpointMethods
from zerocore.config import Config, resolve_batch_sizes
from zerocore.data import DataLoader
from zerocore.engine.compile import CompileMethods
from zerocore.engine.deepspeed_api import EngineSettings
from zerocore.engine.report.reporter import Watch
from zerocore.errors import UsageError
from zerocore.memory import live
from zerocore.optim import building
from zerocore.optim.interface import EngineOptimizer, ShardOptimizer
from zerocore.phases import Phase, phase
from zerocore.recompute.blocks import Recomputation
from zerocore.step.loss_scale import LossScaler, autocast_dtype
from zerocore.step.norm import global_norm
from zerocore.step.overflow import Precision, Verdict, overflow_policy
from zerocore.step.skips import SkipWatch
from zerocore.torch_internals import tree_map_only
from zerocore.zero import parking
from zerocore.zero.accumulation import Accumulation
from zerocore.zero.backward import backward_pass
from zerocore.zero.model import ShardedModel
from zerocore.zero.topology import Topology


class Engine(EngineSettings, CheckpointMethods, CompileMethods, nn.Module):
    """A model that trains across ranks. `zerocore.initialize` makes it.

    Attributes that the engine does not have are looked up on the model.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Config,
        config: dict[str, Any],
        optimizer: Any = None,
        model_parameters: Any = None,
        lr_scheduler: Any = None,
        mpu: Any = None,
        training_data: Any = None,
        collate_fn: Any = None,
    ) -> None:
        super().__init__()
        self.module = model
        self.training = model.training
        self.config = config  # As the script gave it. `settings` is the checked form.
        self.settings = settings
        self.mpu = mpu
        self.global_steps = self.global_samples = self.skipped_steps = 0
        self.training_dataloader: DataLoader | None = None
        self.verdict: Verdict | None = None  # Of the last update.
        self._step_applied = False

        self.topology = Topology.from_mpu(mpu)
        self.batch_sizes = resolve_batch_sizes(settings, self.dp_world_size)
        self.accumulation = Accumulation(
            self.batch_sizes.accumulation_steps, settings.managed_gradient_accumulation
        )
        if training_data is not None:
            self.training_dataloader = self.deepspeed_io(training_data, collate_fn=collate_fn)
        self.loss_scaler = LossScaler.from_config(settings)
        self.skip_watch = SkipWatch(
            self.loss_scaler,
            settings.max_consecutive_skips,
            stop_at_minimum_scale=self.zero_optimization(),
        )
        source = building.choose_optimizer(
            optimizer, model, model_parameters, settings, self.dp_world_size
        )
        self.lr_scheduler = building.choose_scheduler(lr_scheduler, source, settings)
        groups = source.param_groups if source else []
        self.sharded = ShardedModel(
            model, groups, settings, self.topology, self.accumulation, self.loss_scaler
        )

        self.shard_optimizer: ShardOptimizer | None = None
        self.optimizer: EngineOptimizer | None = None
        if source is not None:
            self.shard_optimizer = building.run_on_pieces(
                source, self.sharded, settings, self._steps_per_epoch
            )
            self.optimizer = EngineOptimizer(self.shard_optimizer, self.loss_scaler)
        self.recomputation = Recomputation(model, settings)
        self.watch = Watch(self)
        self.sharded.on_close.callback(self.recomputation.remove)
        self.sharded.on_close.callback(self.watch.close)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or not hasattr(self.module, name):
                raise
        return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, in the config's precision."""
        self._check_alive()
        if "lp_params" in self.sharded.parked:
            self.sharded.check_on_device("forward()")
        fp16, dtype = self.settings.fp16, autocast_dtype(self.settings)
        if fp16.enabled and fp16.auto_cast:
            args = tree_map_only(torch.Tensor, _to_half, args)
        casting = torch.autocast(self.device.type, dtype) if dtype else nullcontext()
        with self._phase("forward"), casting:
            return self.module(*args, **kwargs)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, for a script that calls `backward` on it itself."""
        return self._scaled(loss, self.loss_scaler.scale)

    def _scaled(self, loss: torch.Tensor, scale: float) -> torch.Tensor:
        """Tells the gradient path of `scale`, so that it stays the one place that divides."""
        self._check_trains("backward")
        scaler, reducer = self.loss_scaler, self.sharded.reducer

        def announce(gradient: torch.Tensor) -> None:
            backward_pass.loss_scales[id(scaler)] = scale
            backward_pass.join(reducer)

        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * scale
        if scaled.requires_grad:
            scaled.register_hook(announce)
        return scaled

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Add the loss's gradient to the window's. Returns the loss's share of the window."""
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            raise UsageError(f"backward needs a scalar loss, but got {found}. Pass `loss.mean()`.")
        steps = self.accumulation.steps if scale_wrt_gas else 1
        with self._phase("backward"), backward_pass.managed(divides_by_accumulation=scale_wrt_gas):
            # Tensors outside any engine get the window's share too, as under DeepSpeed.
            self._scaled(loss, self.loss_scaler.scale / steps).backward(retain_graph=retain_graph)
        share = loss / steps
        self.watch.note_loss(share.detach())
        return share

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. At the end of a window, update the weights unless the policy skips."""
        self._check_trains("step")
        if not self.accumulation.syncing:
            raise UsageError("step() cannot be called inside no_sync(). Call it after the block.")
        self._step_applied = False
        if self.accumulation.is_boundary:
            self._raise_save_errors()
            with self._phase("optimizer"):
                self._update(lr_kwargs or {})
            self.watch.after_update()
        self.accumulation.micro_steps += 1

    def _update(self, lr_kwargs: dict[str, Any]) -> None:
        assert self.shard_optimizer is not None and self.optimizer is not None
        model = self.sharded
        model.complete_gradients()
        self.verdict = verdict = overflow_policy(
            global_norm(model),
            self.loss_scaler.scale,
            self.settings.gradient_clipping,
            self._precision(),
            self.settings.bf16.check_grad_overflow,
        )
        self._step_applied, self.optimizer.overflow = verdict.apply, not verdict.apply
        self.global_steps += 1
        self.global_samples += self.batch_sizes.total
        self.skipped_steps += not verdict.apply
        try:
            self.skip_watch.observe(verdict, model, self.global_steps)
            if verdict.apply:
                self.shard_optimizer.update(verdict.multiplier)
                model.refresh_weights("step")
        finally:
            model.reducer.clear()
        if verdict.apply and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, except in the middle of a window, which is the engine's to finish."""
        self.sharded.reducer.zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A block in which backward only accumulates on this rank. Stages 0 and 1."""
        if self.zero_optimization_partition_gradients():
            raise UsageError(
                f"no_sync() needs whole gradients, which stage {self.sharded.stage} does not keep. "
                "Remove it, or use stage 0 or 1."
            )
        if not self.accumulation.syncing:
            raise UsageError("no_sync() cannot be nested. Remove the inner one.")
        self.accumulation.syncing = False
        try:
            yield
        finally:
            self.accumulation.syncing = True

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return self.accumulation.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide that by hand, from the next backward until this is called again."""
        if not self.accumulation.managed:
            raise UsageError(
                "With managed_gradient_accumulation false every step() updates, so there is no "
                "boundary to set. Call step() only where you want one."
            )
        self.accumulation.forced_boundary = bool(is_boundary)

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._step_applied

    def get_global_grad_norm(self) -> torch.Tensor | None:
        """The last update's gradient norm, unscaled and before clipping; None before the first."""
        if self.verdict is None or not self.settings.zero_optimization.compute_grad_norm:
            return None
        return torch.full((), self.verdict.norm, dtype=torch.float64, device=self.device).float()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader:
        """A loader of this rank's share of `dataset`. It shuffles on the "train" route."""
        return DataLoader(
            dataset,
            batch_size or self.batch_sizes.micro,
            rank=self.topology.data_parallel.ranks.index(self.global_rank),
            world_size=self.dp_world_size,
            collate_fn=collate_fn,
            sampler=data_sampler,
            shuffle=route == "train",
            drop_last=self.settings.dataloader_drop_last,
            num_workers=num_local_io_workers or 0,
            pin_memory=pin_memory and self.device.type != "cpu",
        )

    def flush(self) -> None:
        """Put any update that ZenFlow still has pending into the weights. All ranks call it."""
        if self.shard_optimizer is not None:
            self.shard_optimizer.flush()

    def offload_states(
        self,
        include: Any = None,
        device: Any = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Move the kinds of state in `include`, or all, to the host until `reload_states`.

        All ranks call both. The copies are complete on return, whatever `non_blocking` says.
        """
        self._check_alive()
        if getattr(device, "value", device) != "cpu":
            raise UsageError(f'offload_states moves state only to "cpu", not to {device!r}.')
        parking.park(self.sharded, include, pin_memory)

    def reload_states(self, non_blocking: bool = False) -> None:
        """Undo `offload_states`."""
        parking.unpark(self.sharded)

    def empty_partition_cache(self) -> None:
        """Give cached device memory back. No weights stay gathered between calls."""
        get_accelerator().empty_cache()

    def memory_report(self) -> Any:
        """The memory that this rank holds now, in the planner's categories."""
        return live.memory_report(self.sharded)

    def destroy(self) -> None:
        """Remove the hooks and free the training state. At stage 3 all ranks must call it.

        The model keeps its weights; at stage 3 they stay sharded, for `GatheredParameters` or
        another `initialize`.
        """
        try:
            self._finish_saves()
        finally:
            self.sharded.close()
            get_accelerator().empty_cache()

    @contextmanager
    def _phase(self, name: Phase) -> Iterator[None]:
        with phase(name), live.explain_out_of_memory(self.sharded, self.settings, name):
            yield

    def _steps_per_epoch(self) -> int | None:
        loader = self.training_dataloader
        if loader is None or not isinstance(loader.dataset, Sized):
            return None
        return max(1, len(loader) // self.accumulation.steps)

    def _precision(self) -> Precision:
        return "fp16" if self.fp16_enabled() else "bf16" if self.bfloat16_enabled() else "fp32"

    def _check_alive(self) -> None:
        if self.sharded.is_closed:
            raise UsageError(
                "This engine was destroyed, or a later `initialize` took over its parameters. "
                "Use the newer engine, or call `initialize` again."
            )

    def _check_trains(self, call: str) -> None:
        self._check_alive()
        self.sharded.check_on_device(f"{call}()")
        if self.optimizer is None:
            raise UsageError(
                f"{call}() needs an optimizer. Pass one to `initialize`, or add an "
                '"optimizer" section to the config.'
            )


def _to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
