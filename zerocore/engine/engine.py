"""The training loop's verbs. The engine wires the parts together, and computes nothing itself."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from zerocore.accelerator import get_accelerator
from zerocore.checkpoint.background import SaveHandle
from zerocore.checkpoint.checkpointer import Checkpointer
from zerocore.checkpoint.folder import Folder
from zerocore.checkpoint.restore import LoadOptions
from zerocore.comm.control import Control
from zerocore.config import Config
from zerocore.data import DataLoader
from zerocore.data.streams import StreamPeers
from zerocore.engine.compilation import Compilation
from zerocore.engine.deepspeed_api import DeepSpeedApi
from zerocore.engine.report.reporter import Reporter
from zerocore.engine.step_calls import StepCalls
from zerocore.errors import UnsupportedError, UsageError
from zerocore.interrupts import interrupts
from zerocore.log import warn_once
from zerocore.memory import live
from zerocore.optim.engine_optimizer import EngineOptimizer
from zerocore.parallel.mesh import Mesh
from zerocore.phases import Phase, phase
from zerocore.recompute.blocks import Recomputation
from zerocore.step.loss_scale import autocast_dtype
from zerocore.torch_internals import tree_map_only
from zerocore.train_state import TrainState
from zerocore.zero import offload_states
from zerocore.zero.backward import backward_pass
from zerocore.zero.params import lookup_trained
from zerocore.zero.stage3.gathered import outside_gathered_parameters
from zerocore.zero.stage3.scheduler import scheduler
from zerocore.zero.store import OffloadStateTypeEnum
from zerocore.zero.streaming import stream_weights
from zerocore.zero.tensor_parallel import FirstForward


class Engine(DeepSpeedApi):
    """A model that trains across ranks. `zerocore.initialize` makes it.

    Attributes that the engine does not have are looked up on the model.
    """

    def __init__(self, run: TrainState, config: dict[str, Any], mpu: Any) -> None:
        super().__init__()
        self.train_state = run
        self.module = run.model.module
        self.training = self.module.training
        self.config = config  # As the script gave it.
        self.mpu = mpu
        self.optimizer = (
            EngineOptimizer(run.model, run.loss_scaler, self) if run.optimizer else None
        )
        self.recomputation = Recomputation(self.module, run.config)
        self._sharded = run.model
        self._checkpointer = Checkpointer(run)
        self._align_tensor_ranks = FirstForward(run.mesh, mpu)
        self._step_calls = StepCalls(run.model.reducer)
        self._step_applied = self._has_followed = False
        run.model.on_rebuild.append(self.recomputation.apply)
        run.model.on_close.callback(self.recomputation.remove)
        self._compilation = Compilation(run.model)
        self._reporter = Reporter(run)
        run.model.on_close.callback(self._reporter.close)
        run.model.on_close.callback(interrupts.note_end)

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
        if OffloadStateTypeEnum.lp_params in self._sharded.offloaded:
            self._sharded.check_on_device("forward()")
        if not torch.compiler.is_compiling():
            self._align_tensor_ranks(args, kwargs)
            self._begin_forward()
        fp16, dtype = self.settings.fp16, autocast_dtype(self.settings)
        if fp16.enabled and fp16.auto_cast:
            args = tree_map_only(torch.Tensor, _to_half, args)
        casting = torch.autocast(self.device.type, dtype) if dtype else nullcontext()
        with self._phase("forward"), casting, self._reporter.profiler.counting(is_backward=False):
            return self.module(*args, **kwargs)

    def _begin_forward(self) -> None:
        if not torch.is_grad_enabled():
            interrupts.deliver_if_due()
            return
        interrupts.note_training()
        self._reporter.throughput.note_forward()
        self._sharded.follow_changes_if_idle()
        self._has_followed = True

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the loss scale, for a script that calls `backward` on it itself."""
        self._check_trains("backward")
        return self._scaled(loss, self.train_state.loss_scaler.scale)

    def _scaled(self, loss: torch.Tensor, scale: float) -> torch.Tensor:
        """Tells the gradient path of `scale`, so that it stays the one place that divides."""
        scaler, reducer = self.train_state.loss_scaler, self._sharded.reducer

        def announce(gradient: torch.Tensor) -> None:
            backward_pass.loss_scales[id(scaler)] = scale
            reducer.join_backward()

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
        self._check_trains("backward")
        interrupts.note_training()
        if not self._has_followed:  # The script has called the model itself.
            self._sharded.follow_changes_if_idle()
        self._has_followed = False
        run = self.train_state
        steps = run.accumulation.steps if scale_wrt_gas else 1
        scheduler.policy.update_follows = run.accumulation.managed and run.accumulation.is_boundary
        counting = self._reporter.profiler.counting(is_backward=True)
        with self._phase("backward"), backward_pass.managed(scale_wrt_gas), counting:
            # Tensors outside any engine get the window's share too, as under DeepSpeed.
            self._scaled(loss, run.loss_scaler.scale / steps).backward(retain_graph=retain_graph)
        share = loss / steps
        self._reporter.note_loss(share.detach())
        return share

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """End a micro-batch. At the end of a window, update the weights unless the policy skips."""
        self._check_can_step()
        if not self._step_calls.is_repeat("engine"):
            self._end_micro_batch(self.train_state.accumulation.is_boundary, lr_kwargs or {})
        elif self._step_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs or {})
            self._checkpointer.note_update()

    def step_optimizer(self) -> None:
        """The returned optimizer's `step`, which a script may call only once for each window."""
        self._check_can_step()
        window, backwards = self.train_state.accumulation, self._step_calls.backwards_alone()
        if not self._step_calls.is_repeat("optimizer"):
            left = window.steps - window.position
            if window.managed and window.forced_boundary is None and backwards >= left:
                window.micro_steps += left - 1
            self._end_micro_batch(window.is_boundary, lr_kwargs=None)

    def _check_can_step(self) -> None:
        self._check_trains("step")
        if not self.train_state.accumulation.syncing:
            raise UsageError(
                "step() cannot be called inside no_sync() or coalesce_grad_reduction(). Call it "
                "after the block."
            )

    def _end_micro_batch(self, updates: bool, lr_kwargs: dict[str, Any] | None) -> None:
        """Without `lr_kwargs` the scheduler stays where it is."""
        self._step_applied, samples = False, self._count_samples() if updates else 0
        interrupts.note_training()
        if updates:
            self._sharded.follow_changes(in_step=True)
            self._checkpointer.raise_save_errors()
            with self._phase("optimizer"), outside_gathered_parameters(self._sharded):
                self._update(samples, lr_kwargs)
            self._reporter.after_update(samples)
        self._reporter.throughput.note_step(samples)
        self._sharded.reducer.visible.close()
        self.train_state.accumulation.micro_steps += 1
        if updates:
            self._checkpointer.note_update()
            if interrupts.is_on_all_ranks:
                interrupts.deliver()

    def _count_samples(self) -> int:
        """Of the window that ends. Unless the script counts its micro-batches, the config says."""
        sizes, backwards = self.train_state.batch_sizes, self._step_calls.end_window()
        if self.train_state.accumulation.managed:
            return sizes.total
        return backwards * sizes.micro * self.dp_world_size

    def _update(self, samples: int, lr_kwargs: dict[str, Any] | None) -> None:
        assert self.optimizer is not None
        verdict = self.train_state.judge_step()
        self._step_applied, self.optimizer.overflow = verdict.apply, not verdict.apply
        self.train_state.finish_step(verdict, samples)
        if verdict.apply and self.lr_scheduler is not None and lr_kwargs is not None:
            self.lr_scheduler.step(**lr_kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, except in the middle of a window, which is the engine's to finish."""
        if self._sharded.reducer.zero_grad():
            for info in self._sharded.infos:
                if not lookup_trained(info.parameter):
                    info.parameter.grad = None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A block in which backward only accumulates on this rank. Stages 0 and 1."""
        if self.zero_optimization_partition_gradients():
            raise UsageError(
                f"no_sync() needs whole gradients, which stage {self._sharded.stage} does not "
                "keep. Remove it, or use stage 0 or 1."
            )
        with self._summing_locally("no_sync"):
            yield

    @contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """A block whose backward calls share one reduction, at its end. All ranks enter it.

        Meanwhile each rank holds whole gradients, at any stage.
        """
        self._check_trains(call := "coalesce_grad_reduction")
        with self._summing_locally(call):
            yield
        self._sharded.reduce_gradients(call)

    @contextmanager
    def _summing_locally(self, call: str) -> Iterator[None]:
        if not self.train_state.accumulation.syncing:
            raise UsageError(f"{call}() cannot be nested. Remove the inner block.")
        self.train_state.accumulation.syncing = False
        try:
            yield
        finally:
            self.train_state.accumulation.syncing = True

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates the weights."""
        return self.train_state.accumulation.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide that by hand, from the next backward until this is called again."""
        if not self.train_state.accumulation.managed:
            raise UsageError(
                "With managed_gradient_accumulation false every step() updates, so there is no "
                "boundary to set. Call step() only where you want one."
            )
        self.train_state.accumulation.forced_boundary = bool(is_boundary)

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._step_applied

    def get_global_grad_norm(self) -> torch.Tensor | None:
        """The last update's gradient norm, unscaled and before clipping; None before the first."""
        verdict = self.train_state.verdict
        if verdict is None or not self.settings.zero_optimization.compute_grad_norm:
            return None
        return torch.full((), verdict.norm, dtype=torch.float64, device=self.device).float()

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
        return make_loader(
            dataset,
            batch_size or self.train_state.batch_sizes.micro,
            self.settings,
            self.train_state.mesh,
            pin_memory,
            shuffle=route == "train",
            collate_fn=collate_fn,
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            steps_taken=lambda: self.train_state.accumulation.micro_steps,
        )

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        async_save: bool = False,
        keep_last: int | None = None,
    ) -> bool | SaveHandle:
        """Save all training state under `save_dir`/`tag`, by default `global_step<N>`.

        Returns True once the checkpoint is published. With `async_save` it returns a handle, as
        soon as the state is copied. `keep_last` then prunes the tag's series to that many.
        """
        options = save_latest, exclude_frozen_parameters, async_save, keep_last
        with offload_states.reloaded(self._sharded):
            return self._checkpointer.save(save_dir, tag, client_state, *options)

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
        *,
        trust_pickles: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Load `tag`, by default the latest, whatever shape of job saved it.

        Returns the manifest's path and the `client_state`, or (None, None) if there is no
        `latest`. `trust_pickles` lets objects in the checkpoint run code as they are rebuilt.
        """
        options = LoadOptions(
            strict=load_module_strict,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            progress=not load_module_only,
            custom_load_fn=custom_load_fn,
        )
        with offload_states.reloaded(self._sharded), outside_gathered_parameters(self._sharded):
            return self._checkpointer.load(load_dir, tag, options, trust_pickles)

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Write the module's `state_dict` with `torch.save`. Returns whether it was written."""
        with offload_states.reloaded(self._sharded):
            return self._checkpointer.save_16bit_model(
                save_dir, save_filename, exclude_frozen_parameters
            )

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """The full `state_dict` on the first rank, and None elsewhere. accelerate calls this."""
        call = "_zero3_consolidated_16bit_state_dict"
        with offload_states.reloaded(self._sharded):
            return self._checkpointer.full_state_dict(call, exclude_frozen_parameters)

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def stream_weights(
        self, dtype: torch.dtype | None = None, to_rank: int | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter's name and a copy of all of it on the device, cast to `dtype`.

        Stage 3 gathers a bucket at a time, with the next in flight. All ranks call it. With
        `to_rank` only that rank gets the pairs, and the others return when it has had them.
        """
        self._check_alive()
        return stream_weights(self._sharded, dtype, to_rank)

    @property
    def is_compiled(self) -> bool:
        return self._compilation.is_on

    def compile(  # type: ignore[override]
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        """Compile each block in place, with `torch.compile(backend, **compile_kwargs)`.

        A model without blocks is compiled whole.
        """
        self._check_alive()
        if schedule is not None or compiled_autograd_enabled:
            raise UnsupportedError(
                "engine.compile() supports neither DeepCompile's `schedule` nor compiled autograd. "
                "Leave those arguments out."
            )
        self._compilation.start({"backend": backend, **(compile_kwargs or {})})

    def flush(self) -> None:
        """Put any update that ZenFlow still has pending into the weights. All ranks call it."""
        if self.train_state.optimizer is not None:
            self.train_state.optimizer.flush()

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
        if (target := getattr(device, "value", device)) == "none":
            warn_once('offload_states does nothing with the device "none".')
        elif target == "cpu":
            offload_states.offload_states(self._sharded, include, pin_memory)
        else:
            raise UsageError(f'offload_states moves state only to "cpu", not to {device!r}.')

    def reload_states(self, non_blocking: bool = False) -> None:
        """Undo `offload_states`."""
        offload_states.reload_states(self._sharded)

    def empty_partition_cache(self) -> None:
        """Give cached device memory back, and the weights that stage 3 keeps for the next pass."""
        for bucket in self._sharded.buckets:
            bucket.drop_kept()
        scheduler.read_ahead.clear()
        get_accelerator().empty_cache()

    def memory_report(self) -> Any:
        """The memory that this rank holds now, in the planner's categories."""
        return live.memory_report(self._sharded)

    def destroy(self) -> None:
        """Remove the hooks and free the training state. At stage 3 all ranks must call it.

        So they must under ZenFlow, which lands its pending updates. The model keeps its weights;
        at stage 3 they stay sharded, for `GatheredParameters` or another `initialize`.
        """
        try:
            self._checkpointer.close()
            if self.train_state.optimizer is not None:
                self.train_state.optimizer.flush_for_destroy()
        finally:
            self._sharded.close()
            get_accelerator().empty_cache()

    @contextmanager
    def _phase(self, name: Phase) -> Iterator[None]:
        with phase(name), live.explain_out_of_memory(self._sharded, self.settings, name):
            yield

    def _check_alive(self) -> None:
        if self._sharded.is_closed:
            raise UsageError(
                "This engine was destroyed, or a later `initialize` took over its parameters. "
                "Use the newer engine, or call `initialize` again."
            )

    def _check_trains(self, call: str) -> None:
        self._check_alive()
        self._sharded.check_on_device(f"{call}()")
        if self.train_state.optimizer is None:
            raise UsageError(
                f"{call}() needs an optimizer. Pass one to `initialize`, or add an "
                '"optimizer" section to the config.'
            )


def make_loader(
    dataset: Any, batch_size: int, config: Config, mesh: Mesh, pin: bool = True, **options: Any
) -> DataLoader:
    """A loader of this rank's share. Ranks that split one sequence get the same samples."""
    return DataLoader(
        dataset,
        batch_size,
        rank=mesh.batch.index(mesh.rank),
        world_size=len(mesh.batch),
        drop_last=config.dataloader_drop_last,
        pin_memory=pin and get_accelerator().device().type != "cpu",
        peers=StreamPeers(Control("the data loader", [mesh.order]), mesh.batch),
        **options,
    )


def _to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
