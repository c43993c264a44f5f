"""A model with its parameters in buckets: the parts of this package, wired together."""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zerocore.accelerator import get_accelerator
from zerocore.comm.coordinator import Coordinator
from zerocore.comm.fabric import get_fabric
from zerocore.comm.group import Group
from zerocore.config import Config
from zerocore.errors import UnsupportedError, UsageError
from zerocore.phases import phase
from zerocore.zero import adoption
from zerocore.zero.accumulation import Accumulation
from zerocore.zero.agreement import check_same_config, check_same_model
from zerocore.zero.backward import backward_pass
from zerocore.zero.bucket import Bucket, Piece
from zerocore.zero.late_changes import LateChanges
from zerocore.zero.module_hooks import ModuleHooks
from zerocore.zero.offload import bucket_class, check_host_memory
from zerocore.zero.plan import BucketPlan, plan_buckets, weight_dtype
from zerocore.zero.reduction import LossScale, Reducer
from zerocore.zero.registry import build_registry
from zerocore.zero.residency import residency
from zerocore.zero.sharded_weights import ShardedWeights
from zerocore.zero.topology import Topology
from zerocore.zero.weights import Weights

_owners: weakref.WeakValueDictionary[int, "ShardedModel"] = weakref.WeakValueDictionary()
# Peers may read these at any time, so they outlive an engine that was dropped without `close`.
_read_by_peers: dict[tuple[Coordinator, int], list[torch.Tensor]] = {}


class ShardedModel:
    """Owns the model's weights and gradients on this rank. Making one is collective."""

    def __init__(
        self,
        module: nn.Module,
        param_groups: Sequence[Mapping[str, Any]],
        config: Config,
        topology: Topology,
        accumulation: Accumulation,
        loss_scale: LossScale,
    ) -> None:
        zero = config.zero_optimization
        self.module = module
        self.topology = topology
        self.coordinator = coordinator = topology.data_parallel
        self.stage = zero.stage
        self.device = get_accelerator().device()
        self.is_closed = False
        self._forbids_unused = not zero.ignore_unused_parameters
        self.parked: set[str] = set()  # The kinds of state that `offload_states` has moved.
        self.optimizer: Any = None  # The ShardOptimizer, for code that has only a parameter.
        self.on_close = ExitStack()  # For the parts above this package to clean up.
        self._serial = coordinator.next_serial()

        check_same_config(coordinator, config)
        adoption.move_buffers(module, self.device, _dtype(config.data_types.buffer_dtype))
        self.entries = build_registry(
            module, param_groups, topology.rank, coordinator.ranks, weight_dtype(config)
        )
        check_same_model(coordinator, self.entries, param_groups)
        adoption.check_adoptable(self.entries)
        plans = plan_buckets(self.entries, config, on_host=self.device.type == "cpu")
        if "cpu" in (zero.offload_optimizer.device, zero.offload_param.device):
            check_host_memory(get_fabric().world, plans)
        self._groups = self._make_groups(plans, config.same_host_transport)
        self.weights = self._adopt(plans, param_groups)
        self.buckets = [
            bucket_class(weights.plan)(
                weights,
                self._groups[weights.plan.sharding.refresh_ranks(topology.rank)],
                _dtype(config.data_types.grad_accum_dtype),
                [topology.model_parallel_copies(entry) for entry in weights.entries],
            )
            for weights in self.weights
            if weights.plan.is_trained
        ]
        self._sharded = [each for each in self.weights if isinstance(each, ShardedWeights)]
        self.exchange_locations("initialize")
        adoption.return_freed_memory(sum(plan.numel for plan in plans))
        get_accelerator().cache_freed_memory()

        self._module_hooks = ModuleHooks(module, self._sharded, config)
        self._late_changes = LateChanges(module, self.entries, param_groups)
        self.reducer = Reducer(
            self.buckets,
            coordinator,
            accumulation,
            loss_scale,
            stage=zero.stage,
            wire_dtype=_dtype(config.communication_data_type),
            overlap=zero.overlap_comm,
            scale_local_gradients=config.scale_local_gradients,
        )
        # The hooks outlive a dropped engine, so the next `initialize` must still find this.
        self.reducer.owner = self._module_hooks.owner = self

    @property
    def transport_name(self) -> str:
        """How buffers travel between the ranks."""
        if self._groups[self.coordinator.ranks].reads_peers_directly:
            return "shared memory"
        return get_accelerator().communication_backend_name()

    def pieces(self) -> Iterator[Piece]:
        """This rank's piece of every trained parameter."""
        return (piece for bucket in self.buckets for piece in bucket.pieces)

    def used_pieces(self) -> Iterator[Piece]:
        """The pieces that have a gradient."""
        return (piece for bucket in self.buckets for piece in bucket.used_pieces())

    def complete_gradients(self) -> None:
        """Meet the other ranks in `step`, with all gradients in their owners' shards."""
        self.reducer.flush()
        problems = self.coordinator.meet("step", self._late_changes.find())
        if problem := next(filter(None, problems.values()), None):
            raise UnsupportedError(problem)
        self.reducer.drain()
        self.settle()
        if self._forbids_unused:
            self._check_all_used()

    def settle(self) -> None:
        """Release all weights, keeping the script's edits. No peer may be reading meanwhile."""
        if not backward_pass.is_running:
            residency.reset()
        for weights in self.weights:
            if not weights.plan.is_trained:
                weights.settle()
        for bucket in self.buckets:
            bucket.settle()

    def refresh_weights(self, call: str) -> None:
        """Give every rank the weights that their owners have changed. Collective."""
        self.check_on_device(call)
        for bucket in self.buckets:
            bucket.start_publishing()
        for bucket in self.buckets:
            bucket.finish_publishing()
        with phase("communication"), self.coordinator.fence(call):
            for transfer in [bucket.start_refresh() for bucket in self._in_shared_order()]:
                transfer.finish()

    def check_on_device(self, call: str) -> None:
        """Refuse a call that needs what `offload_states` has moved."""
        if self.parked:
            raise UsageError(f"{call} cannot follow offload_states(). Call reload_states() first.")

    def close(self) -> None:
        """Remove the hooks and free the training state. Collective if weights are sharded."""
        if self.is_closed:
            return
        self.is_closed = True
        self.on_close.close()
        if self._sharded and self.coordinator.is_usable:
            with self.coordinator.fence("destroy"):
                self.settle()
        for weights in self._sharded:
            weights.stop_reading_peers()
        _read_by_peers.pop((self.coordinator, self._serial), None)
        self.reducer.close()
        self._module_hooks.remove()
        while self.buckets:
            self.buckets.pop().close()
        self.weights, self._sharded = [], []
        self._groups[self.coordinator.ranks].trim()

    def _check_all_used(self) -> None:
        unused = (piece.entry for piece in self.pieces() if not piece.is_used)
        own = next((entry.name for entry in unused if entry.parameter.requires_grad), None)
        if name := next(filter(None, self.coordinator.meet("step", own).values()), None):
            raise UsageError(
                f"No rank has a gradient for {name}, and ignore_unused_parameters "
                "is false. Use or freeze the parameter, or remove that key."
            )

    def _make_groups(
        self, plans: Sequence[BucketPlan], same_host: bool
    ) -> dict[tuple[int, ...], Group]:
        fabric, rank = get_fabric(), self.topology.rank
        wanted = {self.coordinator.ranks, *(entry.ranks for entry in self.entries)}
        for sharding in {plan.sharding for plan in plans}:
            wanted |= {sharding.gather_ranks(rank), sharding.refresh_ranks(rank)}
        return fabric.groups(wanted, fabric.choose_transport(self.coordinator, same_host))

    def _adopt(self, plans: Sequence[BucketPlan], param_groups: object) -> list[Weights]:
        """Fill the buckets, and take over from any engine that had these parameters before."""
        bucketed = dict.fromkeys(entry for plan in plans for entry in plan.entries)
        for entry in bucketed:
            if (
                previous := _owners.get(id(entry.parameter))
            ) is not None and not previous.is_closed:
                if previous.optimizer is not None:
                    previous.optimizer.hand_over(param_groups)
                previous.close()

        adopted: list[Weights] = []
        counts: Counter[tuple[int, ...]] = Counter()
        for position, plan in enumerate(plans):
            ranks = plan.sharding.ranks
            key = (self._serial, hash(ranks), counts[ranks])
            counts[ranks] += 1
            kind = ShardedWeights if plan.sharding.releases else Weights
            adopted.append(kind(plan, self._groups, self.coordinator, key, position))
            adoption.fill(adopted[-1], self.stage)
        for entry in self.entries:
            if entry in bucketed:
                _owners[id(entry.parameter)] = self
            else:
                adoption.adopt_unbucketed(entry, self._groups)
        return adopted

    def exchange_locations(self, call: str) -> None:
        """Tell the peers where to read this rank's weights, if they read them directly."""
        mine = {("kept", each.key): each.group.locate(each.kept) for each in self._sharded}
        for bucket in self.buckets:
            mine["owned", bucket.weights.key] = bucket.refresh_group.locate(bucket.owned_weights)
        theirs = self.coordinator.meet(call, mine)
        for weights in self._sharded:
            weights.locations = {r: theirs[r]["kept", weights.key] for r in weights.group.ranks}
        for bucket in self.buckets:
            name = ("owned", bucket.weights.key)
            bucket.refresh_locations = {r: theirs[r][name] for r in bucket.refresh_group.ranks}

        if self._groups[self.coordinator.ranks].reads_peers_directly:
            _read_by_peers[self.coordinator, self._serial] = [each.kept for each in self._sharded]
        if not all(weights.needs_no_peers for weights in self._sharded):
            get_fabric().serve_at_exit(self.coordinator)

    def _in_shared_order(self) -> list[Bucket]:
        """The buckets in an order that ranks agree on, whichever local ones each has."""
        return sorted(self.buckets, key=lambda bucket: bucket.weights.key)


def owner_of(parameter: torch.Tensor) -> ShardedModel | None:
    """The live model that has the parameter in a bucket."""
    owner = _owners.get(id(parameter))
    return None if owner is None or owner.is_closed else owner


def _dtype(name: str | None) -> torch.dtype | None:
    return getattr(torch, name) if name else None
