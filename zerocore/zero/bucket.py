"""A bucket on one rank: its buffers, its parameters, and the collectives that move them."""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from zerocore.accelerator.interface import Event
from zerocore.comm.collectives import Collectives, Handle
from zerocore.comm.kept import Kept
from zerocore.comm.messages import Pass
from zerocore.phases import phase
from zerocore.zero import params
from zerocore.zero.aliases import leave_behind
from zerocore.zero.disk import failures
from zerocore.zero.disk.gradients import DiskGradientShard
from zerocore.zero.disk.view import DiskView
from zerocore.zero.disk.weights import DiskParamCopy, ShardReader
from zerocore.zero.edits import Edits
from zerocore.zero.grads.local import LocalGradients
from zerocore.zero.grads.shard import GradientShard
from zerocore.zero.host_copies import host_copies
from zerocore.zero.layout import overlap
from zerocore.zero.offload import ParamCopy
from zerocore.zero.params import Fragment
from zerocore.zero.plan import BucketPlan, Home
from zerocore.zero.properties import install_properties
from zerocore.zero.stage3.loans import Loans
from zerocore.zero.stage3.sharded_param import is_sharded
from zerocore.zero.stage3.views import ShardedViews, remove_ds_attributes, set_ds_attributes
from zerocore.zero.store import GRAD, PARAM, PARAM_COPY, Buffer, Store, Tier
from zerocore.zero.views import PersistentViews, checked_value

if TYPE_CHECKING:
    from zerocore.zero.model import ShardedModel


class ShardState(Enum):
    """SHARDED -`unshard`-> UNSHARDING -`wait_for_unshard`-> UNSHARDED -`reshard`-> SHARDED."""

    SHARDED = auto()  # The parameters are empty. The last all-gather's output may be kept.
    UNSHARDING = auto()  # They still are, and the all-gather has been launched.
    UNSHARDED = auto()  # They are views of its output.
    PERSISTENT = auto()  # They are always views of the parameter shard, which is the whole bucket.


class BucketKey(NamedTuple):
    """The same on all ranks that share a bucket, whichever local ones each has besides."""

    serial: int  # Of the set of buckets that were built together.
    ranks_hash: int = 0
    number: int = 0  # Among those on the same ranks.


class Bucket:
    """Parameters that are all-gathered and reduce-scattered as one; see Note [Shards]."""

    grad_shard: GradientShard  # These two exist while the bucket is trained.
    local_grads: LocalGradients

    def __init__(
        self,
        plan: BucketPlan,
        buffers: Mapping[str, Buffer],
        collectives: Collectives,
        key: BucketKey,
        position: int = 0,
    ) -> None:
        sharding, rank = plan.sharding, collectives.order.rank
        self.plan, self.key = plan, key
        self.position = position  # In the model's order.
        self.model: ShardedModel | None = None  # None under `zero.Init`, and after `close`.
        self.order = collectives.order
        self.group = collectives.subgroup(sharding.ranks)
        self.state_group = collectives.subgroup(sharding.state_ranks(rank))
        self.across_groups = collectives.subgroup(sharding.ranks_across_groups(rank))
        self._reduce_group = collectives.subgroup(sharding.reduce_ranks(rank))
        self._unshard_group = collectives.subgroup(sharding.unshard_ranks(rank))
        self._replicas = collectives.subgroup(sharding.replica_ranks(rank))

        self.param_range = sharding.param_shard(plan.numel, rank)
        own = sharding.optimizer_shard(plan.numel, rank)
        self.fragments = [
            Fragment(info, self, index, *overlap(span, own))
            for index, (info, span) in enumerate(zip(plan.infos, plan.spans, strict=True))
        ]
        slices = [fragment.in_shard for fragment in self.fragments]
        self.store = Store(buffers, overlap(self.param_range, own)[0], slices, collectives.empty)
        self.param_copy: ParamCopy | DiskParamCopy | None = None
        self.upload: Event | None = None  # Ends a write to the optimizer shard's weights.

        self.state = ShardState.SHARDED if sharding.reshards else ShardState.PERSISTENT
        self.edits, self.loans, self.passes = Edits(plan), Loans(self), collectives.passes
        self.views = ShardedViews(plan, self.edits, collectives)
        self.persistent_views = PersistentViews(plan)
        self._all_gather: Handle[torch.Tensor] | None = None  # Set while UNSHARDING.
        self._kept: Kept | None = None  # See Note [Kept outputs].
        self._epoch = 0  # Of the last all-gather.
        self._members = len(self.fragments)  # That have not moved to another bucket.
        self._all_gather_task, self.reduce_task = f"all-gather {key[:]}", f"reduce-scatter {key[:]}"
        self.order.register(
            self._all_gather_task, sharding.ranks, self._serve_all_gather, only_reads=True
        )

    # Taking and giving up parameters

    def adopt(self, unsharded: torch.Tensor) -> None:
        """Take this rank's shard of the values, and make the parameters this bucket's."""
        if unsharded is not self.store[PARAM]:
            self.store[PARAM].copy_(unsharded[self.param_range.start : self.param_range.stop])
        install_properties()
        for fragment in self.fragments:
            leave_behind(fragment.info, self.group.device, self.plan.sharding.reshards)
            if previous := params.lookup(fragment.info.parameter):
                previous.bucket.give_up(previous, keep_id=self.plan.stage == 3)
            params.register(fragment)
        self.follow_store()

    def prepare_training(self, reduce_dtype: torch.dtype, local_sum_dtype: torch.dtype) -> None:
        """Get ready for the parameters' gradients and updates."""
        plan, store = self.plan, self.store
        if PARAM_COPY in store.declared and store.tier(PARAM) is Tier.DISK:
            self.param_copy = DiskParamCopy(store)
        elif PARAM_COPY in store.declared:
            self.param_copy = ParamCopy(store, self.edits)
        buffer = self._reduce_group.gradient_buffer(plan.spans, plan.optimizer_shards, reduce_dtype)
        on_disk = store.tier(GRAD) is Tier.DISK
        self.grad_shard = DiskGradientShard(store) if on_disk else GradientShard(store)
        self.local_grads = LocalGradients(plan, buffer, self.grad_shard, local_sum_dtype)
        self.order.register(
            self.reduce_task, self.group.ranks, self._launch_reduce, self.grad_shard.add_used
        )

    def follow_store(self) -> None:
        """Point the parameters at the parameter shard, which is new or has moved."""
        if self.state is ShardState.PERSISTENT:
            self.persistent_views.attach(self.store[PARAM])
        else:
            self.drop_kept()
            self.loans.forget()
            self.views.detach(was_edited=True)
        self._label_parameters()

    def join(self, model: "ShardedModel") -> None:
        """Become one of this model's buckets, which keeps it alive from now on."""
        self.model = model
        self._label_parameters()

    def _label_parameters(self) -> None:
        # An engine holds each parameter's autograd node, so a way back to it would be a leak.
        for fragment in self.fragments if self.plan.stage == 3 else ():
            if params.lookup(fragment.info.parameter) is fragment:
                set_ds_attributes(fragment.info, None if self.model else self)

    def give_up(self, fragment: Fragment, keep_id: bool = False) -> None:
        """Forget a parameter that lives elsewhere now. The last one takes the memory with it."""
        params.unregister(fragment)
        if not keep_id:
            remove_ds_attributes(fragment.info.parameter)
        self._members -= 1
        if not self._members:
            self.store.free()
            self.persistent_views = PersistentViews(self.plan)

    def close(self) -> None:
        """Free the training state. At stage 3 the parameters stay in the bucket."""
        self.model = self.param_copy = self._kept = None
        self._label_parameters()
        self.order.forget_recordings()
        # Through the backend from now on, so that a peer may drop its shard at any time.
        self._unshard_group = self._unshard_group.through_backend()
        self.store.free(keep=[PARAM])
        for fragment in self.fragments:
            fragment.state = {}
            if self.plan.stage < 3:
                self.give_up(fragment)

    # Stage 3

    @property
    def is_offloaded(self) -> bool:
        """Whether the parameter shard is on the host or the disk."""
        return self.store.tier(PARAM) is not Tier.DEVICE

    @property
    def home(self) -> Home:
        """Where the parameter shard is."""
        declared = self.store.declared[PARAM]
        return Home(self.store.tier(PARAM), declared.is_pinned, declared.folder)

    @property
    def is_unsharded(self) -> bool:
        return self.state is ShardState.UNSHARDED

    @property
    def needs_peers(self) -> bool:
        """Whether an all-gather needs the other ranks to launch it too."""
        group = self._unshard_group
        return not group.is_alone and (self.is_offloaded or not group.is_one_sided)

    def unshard(self, backward: bool) -> None:
        """Launch the all-gather of the parameters, unless they are here or on their way."""
        forward = Pass.TRAINING_FORWARD if torch.is_grad_enabled() else Pass.INFERENCE_FORWARD
        in_pass = Pass.BACKWARD if backward else forward
        self.loans.settle()
        if (kept := self._kept) is not None:
            if self.needs_peers:
                self.order.begin_pass(self._all_gather_task, in_pass)
            if self.order.kept.is_fresh(kept) and self.views.was_only_read:
                self._all_gather, self.state = Handle(kept.output), ShardState.UNSHARDING
                self._epoch = kept.epoch
            self._kept = kept = None
        self._request_all_gather(in_pass)

    def _request_all_gather(self, in_pass: Pass) -> None:
        if self.state is not ShardState.SHARDED:
            return
        backward = in_pass is Pass.BACKWARD
        with phase("communication"):
            if self.needs_peers:
                position = -2 * self.position - 1 if backward else self.position
                self.order.request(self._all_gather_task, backward, position, in_pass)
            else:
                self._serve_all_gather(True, {})

    def wait_for_unshard(self) -> None:
        """Give the parameters their elements, once the all-gather has been launched."""
        self.views.check_dtypes()
        self.views.attach(self._wait_for_all_gather())
        self.state = ShardState.UNSHARDED

    def reshard(self, keep: bool = False) -> None:
        """Empty the parameters. Edited ones stay until `adopt_edits`, when no peer is reading.

        With `keep`, the next `unshard` needs no all-gather, unless the weights change before it.
        """
        if self.state is ShardState.UNSHARDING:
            self._wait_for_all_gather()
        elif self.state is ShardState.UNSHARDED and not self.views.edited():
            if keep and (output := self.views.unsharded) is not None:
                self._kept = Kept(output, self._epoch, (self.key.serial, self.key.number))
                if self.needs_peers:
                    self.order.kept.shared.add(self._kept)
            self.views.detach()
            self.state = ShardState.SHARDED

    def drop_kept(self) -> None:
        """Let go of an output that `reshard` has kept."""
        self._kept = None

    def prefetch(self) -> None:
        """Launch the all-gather of a `gather` to come."""
        self.drop_kept()
        self._request_all_gather(Pass.NONE)

    def cancel_prefetch(self) -> None:
        """Drop its result, if nothing has taken it."""
        if self.state is ShardState.UNSHARDING:
            self.reshard()

    def gather(self, all_ranks_call: bool = False) -> torch.Tensor:
        """The unsharded bucket, for reading only. The parameters stay as they are."""
        if self.views.unsharded is not None:
            return self.views.unsharded
        self.drop_kept()  # A peer may have none, and then counts on this rank to ask too.
        with self.passes.reading():
            if all_ranks_call:
                self._serve_all_gather(True, {})
            self._request_all_gather(Pass.NONE)
            return self._wait_for_all_gather()

    def _wait_for_all_gather(self) -> torch.Tensor:
        assert self._all_gather is not None
        with phase("communication"):
            unsharded, self._all_gather = self._all_gather.wait(), None
        self.state = ShardState.SHARDED
        return unsharded

    def _serve_all_gather(self, is_asked: bool, askers: Mapping[int, Any]) -> None:
        if is_asked:
            self._all_gather, self.state = self._launch_all_gather(), ShardState.UNSHARDING
            self._epoch = self.order.kept.epoch
        elif any(rank in askers for rank in self._unshard_group.ranks):
            self._launch_all_gather().wait()

    def _launch_all_gather(self) -> Handle[torch.Tensor]:
        with torch.inference_mode(False):
            if not self.is_offloaded:
                return self._unshard_group.all_gather(self.store[PARAM], self.views.was_only_read)
            group = self._unshard_group.through_backend()
            unsharded = group.empty(self.plan.numel, self.plan.dtype)
            shard = unsharded[self.param_range.start : self.param_range.stop]
            uploaded = host_copies().to_device(shard, self._shard_on_host())
            if group.is_alone:
                return Handle(unsharded, uploaded)
            with host_copies().behind_uploads():
                return group.all_gather_into(unsharded, shard)

    def _shard_on_host(self) -> torch.Tensor:
        if not isinstance(shard := self.store[PARAM], DiskView):
            return shard
        reader = self.model.shard_reader if self.model else ShardReader()
        values, error = reader.read(shard, self.store.declared[PARAM].is_pinned)
        if error is not None and not failures.are_put_off():  # See Note [Disk errors].
            if not self.needs_peers:
                raise error
            self.order.report_fault(str(error))
        return values

    # Gradients and the update

    def reduce_grads(self, indices: Iterable[int], factor: float, in_pass: Pass) -> None:
        """Launch the reduce-scatter of these parameters' `.grad`, and of any local sum."""
        buffer = self.local_grads.pack(indices, factor)
        if not buffer.packed:
            return
        description = self.group.describe(buffer)
        if self.group.is_alone:
            self.grad_shard.add_used(buffer.packed)
            self._launch_reduce(True, {self.order.rank: description})
        else:
            position = -2 * self.position
            self.order.request(
                self.reduce_task, True, position, in_pass, buffer.packed, description
            )

    def reduce_from(self, senders: Mapping[int, tuple[int, Any]]) -> None:
        """Launch a reduce-scatter that no task asks for, from each sender's bits and payload."""
        for bits, _ in senders.values():
            self.grad_shard.add_used(bits)
        payloads = {rank: payload for rank, (_, payload) in senders.items()}
        self._launch_reduce(self.order.rank in senders, payloads)

    def _launch_reduce(self, is_asked: bool, senders: Mapping[int, Any]) -> None:
        assert self.model is not None
        group, buffer = self._reduce_group, self.local_grads.buffer
        with phase("communication"):
            if self.across_groups.size == 1 or any(rank in senders for rank in group.ranks):
                handle = group.reduce_scatter(buffer, is_asked, senders)
            else:  # Only other groups have a gradient.
                handle = Handle([group.empty(self.plan.optimizer_numel, buffer.dtype).zero_()])
        self.model.reducer.track(self, handle, has_sent=is_asked and self.group.size > 1)

    def used_fragments(self) -> Iterator[Fragment]:
        """The fragments that have a gradient."""
        used = self.grad_shard.used
        return (fragment for fragment in self.fragments if used >> fragment.index & 1)

    def all_gather_params(self) -> Handle[torch.Tensor]:
        """Launch the all-gather of the updated parameters among the replicas."""
        param, own = self.store[PARAM], self.store.shard(PARAM)
        upload, self.upload = self.upload, None
        if upload is not None:
            if self._replicas.is_alone:
                return Handle(param, upload)
            upload.wait()
        if not self.is_offloaded or self._replicas.is_alone:
            return self._replicas.all_gather_into(param, own)
        # Only the device is connected to the other ranks.
        group = self._replicas.through_backend()
        return Handle(param.copy_(group.all_gather(own.to(group.device, copy=True)).wait()))

    def finish_all_gather(self) -> None:
        """Show its result to whatever shares a parameter's memory."""
        self.persistent_views.copy_out(self.store[PARAM])
        self.loans.renew()

    # What the script reads and edits

    def param_shard_of(self, index: int) -> tuple[slice, torch.Tensor]:
        """Which of a parameter's elements lie in the parameter shard, and a view of them."""
        here, elements = overlap(self.param_range, self.plan.spans[index])
        return elements, self.store[PARAM][here]

    def read(self, index: int) -> torch.Tensor:
        """One parameter's current value, for reading only. It is all-gathered if need be."""
        parameter = self.plan.infos[index].parameter
        return self.plan.view(self.gather(), index) if is_sharded(parameter) else parameter.detach()

    def write(self, index: int, value: torch.Tensor) -> None:
        """Set one parameter from its full value, inside `group.writing_shards`."""
        parameter = self.plan.infos[index].parameter
        self.write_shard(index, self._own_part(index, value))
        if self.state is ShardState.PERSISTENT:
            self.persistent_views.copy_out(self.store[PARAM], only=index)
        elif not is_sharded(parameter):
            parameter.detach().copy_(value.detach())

    def write_shard(self, index: int, values: torch.Tensor) -> None:
        """Set those of a parameter's elements that lie in the parameter shard."""
        if self.is_offloaded:
            host_copies().wait_for_uploads()
        self.edits.note_write(index)
        self._epoch, self._kept = -1, None  # Nor is an output kept that is in use now.
        self.store.write_param(overlap(self.param_range, self.plan.spans[index])[0], values)
        self.order.note_written()

    def edited(self) -> list[int]:
        """The unsharded parameters that this rank may have other values of than its peers."""
        if self.state is ShardState.PERSISTENT:
            return self.edits.since_agreement()
        return self.views.edited() if self.is_unsharded else []

    def adopt_edits(self) -> None:
        """Reshard, and put what the script did to the parameters into the optimizer's weights.

        No peer may be reading the parameter shard meanwhile.
        """
        if self.state is ShardState.PERSISTENT:
            self.persistent_views.copy_in(self.store[PARAM])
        else:
            self.views.check_dtypes()
            self.reshard()
            self.drop_kept()
            if self.is_offloaded:
                host_copies().wait_for_uploads()
        if self.state is ShardState.UNSHARDED:
            for index in self.views.edited():
                self.write_shard(
                    index, self._own_part(index, checked_value(self.plan.infos[index]))
                )
            self.views.detach(was_edited=True)
            self.state = ShardState.SHARDED
        self.loans.move(to_host=False)
        if self.param_copy is not None:
            self.param_copy.adopt_edits()

    def unsharded_buffers(self) -> list[torch.Tensor]:
        """The all-gather's output, if there is one, for a memory report."""
        holder = self._all_gather or self._kept
        buffer = holder.output if holder else self.views.unsharded
        return [] if buffer is None else [buffer]

    def _own_part(self, index: int, value: torch.Tensor) -> torch.Tensor:
        return self.plan.infos[index].flatten(value.detach())[self.param_shard_of(index)[0]]
