"""A model with its parameters in buckets: building them, rebuilding them, and closing them."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.communicators import get_communicators
from zerocore.comm.control import Control
from zerocore.config import Config
from zerocore.errors import DiskError, UsageError
from zerocore.log import is_first_rank, warn_once
from zerocore.op_builder import compile_ahead
from zerocore.parallel.mesh import Mesh, world_control
from zerocore.phases import phase
from zerocore.torch_internals import set_grad
from zerocore.zero.adoption import check_adoptable, return_freed_memory
from zerocore.zero.aliases import refuse_outdated
from zerocore.zero.anchor import anchored
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket
from zerocore.zero.buffers import SharedBuffers
from zerocore.zero.build import ModelPlan, fill_buckets, plan_model
from zerocore.zero.changes import ChangeDetector
from zerocore.zero.describe import ParamGroups
from zerocore.zero.disk.agreement import failing_together
from zerocore.zero.disk.file import finish_writes
from zerocore.zero.disk.view import DiskView
from zerocore.zero.disk.weights import ShardReader
from zerocore.zero.grads.accumulation import Accumulation
from zerocore.zero.grads.reducer import LossScale, Reducer
from zerocore.zero.handover import Saved, restore_state, save_state
from zerocore.zero.numa import bind_to_device
from zerocore.zero.optimizer import OptimizerFactory, ShardOptimizer
from zerocore.zero.overlap import ParamAllGather
from zerocore.zero.params import Fragment, ParamInfo
from zerocore.zero.plan import local_sum_dtype, reduce_dtype
from zerocore.zero.rank_edits import check_same_edits
from zerocore.zero.stage3.hooks import install_hooks
from zerocore.zero.stage3.scheduler import scheduler
from zerocore.zero.store import PARAM, OffloadStateTypeEnum, Tier


class ShardedModel:
    """Owns the model's weights, gradients and optimizer state on this rank.

    Making one is collective over the whole job. It takes over from any that had the parameters.
    """

    def __init__(
        self,
        module: nn.Module,
        config: Config,
        mesh: Mesh,
        optimizer_factory: OptimizerFactory | None,
        accumulation: Accumulation,
        loss_scale: LossScale,
    ) -> None:
        self.module, self.config, self.mesh, self.order = module, config, mesh, mesh.order
        self.stage = config.zero_optimization.stage
        self.device = get_accelerator().device()
        self.optimizer_tier = Tier.DEVICE
        self.shard_reader = ShardReader()
        self.infos: list[ParamInfo] = []
        self.buckets: list[Bucket] = []
        self.trained_buckets: list[Bucket] = []
        self.shared_buffers = SharedBuffers(module)
        self.optimizer_factory = optimizer_factory
        self.optimizer: ShardOptimizer | None = None
        self.reducer = Reducer(self.order, config, accumulation, loss_scale)
        self.param_all_gather = ParamAllGather(module, [], may_overlap=False)
        self.offloaded: set[OffloadStateTypeEnum] = set()  # By `offload_states`.
        self.pins_offloaded = True
        self.on_close = ExitStack()  # For the parts above this package to clean up.
        self.on_rebuild: list[Callable[[], None]] = []  # And to follow.
        self.is_closed = False
        self.passes_state_on = False  # To a successor with another optimizer of the same class.
        self.has_step_hooks = False  # On any rank, as of `complete_gradients`.
        self._attachments = ExitStack()

        control = world_control("initialize")
        bind_to_device(control, config)
        self._link = get_communicators().choose_transport(self.order, config.same_host_transport)
        self._build(plan_model(self, control), control)
        control.run(self._compile_kernels)

    @property
    def param_groups(self) -> ParamGroups:
        return self.optimizer_factory.source.param_groups if self.optimizer_factory else []

    @property
    def shares_memory(self) -> bool:
        """Whether the ranks read each other's buffers in place."""
        return bool(self._link and self._link.arenas)

    @property
    def uses_disk(self) -> bool:
        """Whether the config offloads to NVMe, which is the same on all ranks."""
        zero = self.config.zero_optimization
        return "nvme" in (zero.offload_optimizer.device, zero.offload_param.device)

    @property
    def is_summoned(self) -> bool:
        """Whether some parameter is inside `GatheredParameters`."""
        return any(bucket.views.summoned for bucket in self.buckets)

    def shares_optimizer(self, other: "ShardedModel") -> bool:
        """Whether this one's optimizer goes on from the other's state."""
        ours, theirs = self.optimizer_factory, other.optimizer_factory
        if ours is None or theirs is None:
            return False
        is_alike = type(ours.source) is type(theirs.source)
        return ours.source is theirs.source or (other.passes_state_on and is_alike)

    def keeps_gradient(self, parameter: torch.Tensor) -> bool:
        """Whether a sharded parameter that is not trained has a use for its gradient."""
        is_joining = self.changes.is_joining_optimizer(parameter)  # The next `rebuild` takes it.
        return is_joining or self.reducer.ungrouped.keeps(parameter)

    def fragments(self) -> Iterator[Fragment]:
        """This rank's fragment of every trained parameter."""
        return (fragment for bucket in self.trained_buckets for fragment in bucket.fragments)

    def used_fragments(self) -> Iterator[Fragment]:
        """The fragments that have a gradient."""
        return self.reducer.used_fragments()

    def complete_gradients(self) -> None:
        """Wait for the other ranks in `step`, with all gradients in their shards."""
        self.reducer.flush()
        has_hooks = self.optimizer is not None and any(self.optimizer.script_hooks())
        along = self.shared_buffers.digest(), has_hooks
        if not (are_alike := check_same_edits(self.order, self.buckets, "step", along)):
            has_hooks = any(self.order.all_gather_number("step", has_hooks))
        self.has_step_hooks = has_hooks
        self.reducer.complete_shards()
        self.shared_buffers.share_changes(self.collectives, "step", are_alike)
        self.adopt_edits()
        if any(bucket.persistent_views.has_outsiders for bucket in self.trained_buckets):
            check_adoptable(self.infos)  # `a.data = b.data` puts two on the same memory.
        if not self.config.zero_optimization.ignore_unused_parameters:
            self._check_all_used()

    def reduce_gradients(self, call: str) -> None:
        """Bring all gradients so far into their shards, ahead of `step`. Collective."""
        self._reduce_everything(Control(call, [self.order]))
        self.reducer.note_boundary()

    def adopt_edits(self) -> None:
        """Reshard all buckets, keeping the script's edits. No peer may be reading meanwhile."""
        self.param_all_gather.wait()
        if not backward_pass.is_running:
            scheduler.reset()
        self.shard_reader.drop_ahead()
        for bucket in self.buckets:
            bucket.adopt_edits()

    def note_update(self, fragments: Iterable[Fragment]) -> None:
        """Outdate the graphs and the tensors that hold these parameters' old values."""
        updated = list(fragments)
        for bucket, own in groupby(updated, lambda fragment: fragment.bucket):
            bucket.edits.note_update([fragment.index for fragment in own])
        refuse_outdated(updated)

    def all_gather_params(self, call: str, overlap: bool = False) -> None:
        """All-gather the updated parameters. It follows a barrier in the same `call`.

        With `overlap` that may go on beside the next forward; see Note [Parameters in flight].
        """
        self.check_on_device(call)
        copies = [bucket.param_copy for bucket in self.trained_buckets if bucket.param_copy]
        for copy in copies:
            copy.write_back()
        for copy in copies:
            copy.wait_for_write_back()
        with phase("communication"), self.collectives.reading_shards(call):
            self.param_all_gather.launch(overlap)
        for bucket in self.buckets:
            if not bucket.plan.is_trained:  # A load has written all of its shard.
                bucket.finish_all_gather()
        self.order.note_written()

    def register_shards(self, call: str) -> None:
        """Tell the transport of the parameter shards, which are new or have moved. Collective."""
        on_device = (bucket for bucket in self.buckets if not bucket.is_offloaded)
        self.collectives.register_shards(call, {b.key: b.store[PARAM] for b in on_device})
        self.order.note_written()
        if any(bucket.plan.sharding.reshards and bucket.needs_peers for bucket in self.buckets):
            get_communicators().serve_at_exit(self.order)

    def check_on_device(self, call: str) -> None:
        """Refuse a call that needs what `offload_states` has moved."""
        if self.offloaded:
            raise UsageError(f"{call} cannot follow offload_states(). Call reload_states() first.")

    def check_disk(self) -> None:
        """Raise if state on the disk has been lost on this rank, by any write so far."""
        if not self.uses_disk:
            return
        finish_writes()
        for bucket in self.buckets:
            for _, tensor in bucket.store.allocated():
                if isinstance(tensor, DiskView) and tensor.extent.file.failure is not None:
                    raise DiskError(tensor.extent.file.failure)

    def follow_changes(self, in_step: bool = False, for_checkpoint: bool = False) -> None:
        """Rebuild, if the script has changed the model or the optimizer. Collective if it has."""
        factory, built = self.optimizer_factory, self.optimizer
        outdated = factory.find_change(built) if factory and built else None
        if change := self.changes.find(for_checkpoint) or outdated:
            self.rebuild(change, keep_grads=in_step or self.reducer.has_run)

    def follow_changes_if_idle(self) -> None:
        """The same, unless the parameters cannot move now. Then `step` will catch up."""
        if self.changes.find() and not (
            self.offloaded or self.is_summoned or backward_pass.is_running
        ):
            self.follow_changes()

    def rebuild(self, change: str, keep_grads: bool, has_state: Collection[int] = ()) -> None:
        """Build the buckets for the model as it is now, and keep all state. Collective.

        With `keep_grads`, the `.grad` of parameters that were not trained joins the window's.
        `has_state` is as for `describe_parameters`.
        """
        if self.is_summoned:
            raise UsageError(f"Leave GatheredParameters before this call, since {change}.")
        self.reducer.visible.apply_edits()
        self.order.barrier("a rebuild", reason=change)
        control = Control("a rebuild", [self.order])
        with torch.inference_mode(False):
            self._reduce_everything(control)
            with self.collectives.writing_shards(control.call):
                for bucket in self.buckets:
                    bucket.adopt_edits()
            planned = plan_model(self, control, has_state, self.changes.left_alone())
            self._warn_of_untrained(planned)
            self._build(planned, control, is_rebuild=True, keep_grads=keep_grads)
            self._reduce_everything(control)
        for callback in self.on_rebuild:
            callback()

    def close(self) -> None:
        """Remove the hooks and free the training state. Collective if weights are sharded."""
        if self.is_closed:
            return
        self.is_closed = True
        self.on_close.close()
        is_sharded = any(bucket.plan.sharding.reshards for bucket in self.buckets)
        if is_sharded and self.order.channel.failure is None:
            with self.collectives.writing_shards("destroy"):
                self.adopt_edits()
        self.reducer.clear()
        self._close_buckets()
        self.collectives.trim()

    def _build(
        self,
        planned: ModelPlan,
        control: Control,
        is_rebuild: bool = False,
        keep_grads: bool = False,
    ) -> None:
        if self.optimizer_factory is not None:
            self.optimizer_tier = self.optimizer_factory.tier
        with failing_together(control, self.uses_disk):
            self._replace_buckets(planned, control.call, is_rebuild, keep_grads)
            for bucket in self.buckets:
                bucket.store.reserve_disk()

    def _replace_buckets(
        self, planned: ModelPlan, call: str, is_rebuild: bool, keep_grads: bool
    ) -> None:
        subgroups, callers = planned.subgroups(self.mesh.rank), self.order if is_rebuild else None
        collectives = get_communicators().collectives(
            self.order, subgroups, self._link, callers, not self.config.communication_data_type
        )
        saved: dict[int, Saved] = {}
        before = [info for bucket in self.buckets for info in bucket.plan.infos]
        for owner in dict.fromkeys([self] * is_rebuild + planned.current_owners()):
            if owner.optimizer is not None:
                likeness = self.shares_optimizer(owner), owner is self
                saved |= save_state(owner.optimizer, planned.infos, *likeness)
            self._close_buckets() if owner is self else owner.close()
        shared_state = self.optimizer.shared_state() if self.optimizer else {}

        for info in () if keep_grads else (i for plan in planned.buckets for i in plan.infos):
            set_grad(info.parameter, None)
        self.buckets = fill_buckets(planned, collectives, before)
        self.infos, self.collectives = planned.infos, collectives
        self._attach_buckets(call)
        self.shared_buffers.adopt(self.infos, collectives, call)
        if self.optimizer_factory is not None:
            self.optimizer = self.optimizer_factory.build(self)
            self.optimizer.load_shared_state(shared_state)
            has_widened = restore_state(self.optimizer, saved)
            if any(self.order.all_gather_object(call, has_widened).values()):
                self.all_gather_params(call)
        collectives.trim()
        return_freed_memory(sum(plan.numel for plan in planned.buckets))
        get_accelerator().cache_freed_memory(not self.uses_disk)

    def _attach_buckets(self, call: str) -> None:
        for bucket in self.buckets:
            bucket.join(self)
        self._attachments.enter_context(anchored(self, self.module))
        self.trained_buckets = [bucket for bucket in self.buckets if bucket.plan.is_trained]
        for bucket in self.trained_buckets:
            job = bucket.plan, self.mesh, self.config
            bucket.prepare_training(reduce_dtype(*job), local_sum_dtype(*job))
        self.changes = ChangeDetector(self.module, lambda: self.param_groups, self.infos)
        if sharded := [bucket for bucket in self.buckets if bucket.plan.sharding.reshards]:
            install_hooks(self.module, self.infos, sharded, self.config, self._attachments)
        self.reducer.attach(self.trained_buckets)
        if self.optimizer_factory is not None:
            self.reducer.ungrouped.attach(self.infos, self.collectives)
        may_overlap = self.stage in (1, 2) and self.config.zero_optimization.overlap_comm
        self.param_all_gather = ParamAllGather(self.module, self.trained_buckets, may_overlap)
        self.register_shards(call)

    def _compile_kernels(self) -> None:
        """Now, rather than inside the first backward, where each rank would hold up the others."""
        dtypes = [
            (bucket.plan.dtype, bucket.local_grads.buffer.dtype, bucket.grad_shard.declared.dtype)
            for bucket in self.trained_buckets
        ]
        compile_ahead(self.device, dtypes, (b.store.adam_variant for b in self.trained_buckets))

    def _warn_of_untrained(self, planned: ModelPlan) -> None:
        known = {id(info.parameter) for info in self.infos}
        new = (info for info in planned.infos if id(info.parameter) not in known)
        names = [info.name for info in new if info.parameter.requires_grad and not info.is_trained]
        if names and self.optimizer is not None and is_first_rank():
            warn_once(
                f"{names[0]} is new, and in none of the optimizer's groups, so it is not trained. "
                "Pass it to optimizer.add_param_group."
            )

    def _reduce_everything(self, control: Control) -> None:
        self.reducer.flush()
        control.barrier()
        self.reducer.complete_shards()

    def _close_buckets(self) -> None:
        self.param_all_gather.wait()
        self.param_all_gather = ParamAllGather(self.module, [], may_overlap=False)
        if self.optimizer is not None:
            self.optimizer.close()
        self.reducer.attach([])
        self.reducer.ungrouped.attach([], None)
        self._attachments.close()
        for bucket in self.buckets:
            bucket.close()
        self.buckets, self.trained_buckets = [], []
        self.collectives.unregister_shards()

    def _check_all_used(self) -> None:
        unused = (fragment.info for fragment in self.fragments() if not fragment.is_used)
        own = next((info.name for info in unused if info.parameter.requires_grad), None)
        if name := next(filter(None, self.order.all_gather_object("step", own).values()), None):
            raise UsageError(
                f"No rank has a gradient for {name}, and ignore_unused_parameters "
                "is false. Use or freeze the parameter, or remove that key."
            )
