"""Each rank runs the optimizer's own `step` on the whole parameters that it owns."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from zerocore.errors import CheckpointError
from zerocore.op_builder import ops_for
from zerocore.optim.adam import give_step_as_tensor
from zerocore.optim.engine_optimizer import group_settings
from zerocore.optim.exchange import Exchange, Tensors, assign_owners, in_batches
from zerocore.optim.kinds import known_coupling
from zerocore.optim.whole.coupling import CouplingWatch, coupling_error
from zerocore.optim.whole.family import Family, Place
from zerocore.optim.whole.loan import absent, lent, may_use_positions
from zerocore.optim.whole.state import WholeState, moved
from zerocore.torch_internals import inner_tensors, tree_leaves
from zerocore.zero.edits import checksum
from zerocore.zero.fingerprint import digests, fingerprint
from zerocore.zero.model import ShardedModel
from zerocore.zero.optimizer import FragmentState, ShardOptimizer, write_master, writing_masters
from zerocore.zero.params import Fragment
from zerocore.zero.store import MASTER, Category, Tier


class WholeAdapter(ShardOptimizer):
    """The master weights stay sharded, and travel to the owners and back with each step.

    A parameter whose bucket is not sharded has no owner: every rank steps it.
    """

    def __init__(
        self, source: torch.optim.Optimizer, model: ShardedModel, owners_by_id: dict[int, int]
    ) -> None:
        """Collective. Parameters keep any owners in `owners_by_id`, to which the rest are added."""
        super().__init__(source, model)
        self.family, self.is_lent = Family(source), False
        self._is_known = known_coupling(source) is not None
        self._couples = getattr(source, "couples_parameters", known_coupling(source))
        self._uses_positions = functools.cache(functools.partial(may_use_positions, self.family))
        fragments = list(model.fragments())
        self._state = WholeState(self.family, (each.info.parameter for each in fragments))

        sharded = [each for each in fragments if each.bucket.plan.sharding.optimizer_shards > 1]
        owners = assign_owners(sharded, lambda f: f.info.numel, self._fix(sharded, owners_by_id))
        owners_by_id.update({id(each.info.parameter): rank for each, rank in owners.items()})
        self._exchange = Exchange(owners, model.mesh.rank)
        self._batches = [
            [each for bucket in batch for each in bucket.fragments]
            for batch in in_batches(model.trained_buckets)
        ]
        self._elsewhere = [each for each in fragments if not self._exchange.is_here(each)]
        differs = bool(owners) or any(each.info.placement.is_local for each in fragments)
        self._ranks_differ = any(model.order.all_gather_object("initialize", differs).values())
        self._changed: set[Place] = set()  # By any step so far.
        self._first_digests: dict[str, list[int]] | None = None  # As of before the first step.

    def owner_of(self, fragment: Fragment) -> int | None:
        return self._exchange.owners.get(fragment)

    def update(self, multiplier: float) -> None:
        if self._first_digests is None:
            self._first_digests = self._unsaved_digests()
        with self.lending("step", multiplier) as has_gradients:
            if has_gradients:
                self.source.step()

    @contextmanager
    def lending(self, call: str, multiplier: float | None = None) -> Iterator[bool]:
        """A block in which the optimizer has its parameters; see Note [Loans]. Collective.

        With a `multiplier` they have their gradients too. It yields whether this rank has any.
        """
        buckets, failure = self.model.trained_buckets, None
        with writing_masters(buckets):
            weights = self._gather(lambda fragment: fragment.master, every=True)
            gradients = {} if multiplier is None else self._gradients(multiplier)
            if not self._is_known:  # It may keep a `.data` or a `.grad`, so neither is a shard.
                for tensors in (weights, gradients):
                    unowned = tensors.keys() - self._exchange.owners.keys()
                    tensors.update({each: tensors[each].clone() for each in unowned})
            before = self.family.scalars(not self._is_known)
            try:
                with self._showing(call.rpartition(".")[2], weights, gradients):
                    yield bool(gradients)
            except Exception as error:
                failure = error
            gradients.clear()
            self._agree(call, before, failure)
            for batch in self._batches:
                self._exchange.scatter(weights, {each: each.master for each in batch})
            if not self._is_known and self.model.stage == 0:
                self._keep_copies_equal(call)

    def snapshot(self, fragment: Fragment) -> FragmentState:
        master, info = super().snapshot(fragment).stored_master, fragment.info
        values = self._state.read(info.parameter) if self._exchange.is_here(fragment) else {}
        elements = {
            key: info.flatten(value.detach())
            for key, value in values.items()
            if isinstance(key, str)
            and key != "step"
            and info.is_like(value)
            and value.is_contiguous()
        }
        return FragmentState(master, elements, {k: values[k] for k in values if k not in elements})

    def restore(self, fragment: Fragment, state: FragmentState) -> None:
        state = state.without_zenflow()
        write_master(fragment, state.master)
        info, device, values = fragment.info, fragment.master.device, {}
        if self._exchange.is_here(fragment):
            values = moved(state.shared, device)
            give_step_as_tensor(self.source, values)
            # The fused Adam may have saved its moments in 16 bits.
            dtype = fragment.master.dtype if isinstance(self.source, torch.optim.Adam) else None
            values |= {k: info.unflatten(v.to(device, dtype)) for k, v in state.elements.items()}
        self._state.write(info.parameter, values)

    def take_unsharded_state(self, fragment: Fragment) -> dict[Any, Any]:
        values = self._state.read(fragment.info.parameter)
        self._state.write(fragment.info.parameter, {})
        return values if any(map(torch.is_tensor, tree_leaves(values))) else {}

    def adopt_state_edits(self) -> None:
        """The script edits the state itself."""

    def adopt_loaded_state(self) -> None:
        for fragment in filter(self._exchange.is_here, self.model.fragments()):
            parameter, device = fragment.info.parameter, fragment.master.device
            self._state.write(parameter, moved(self._state.read(parameter), device))
        self.show_state()

    def show_state(self) -> None:
        self._state.mark_elsewhere([each.info.parameter for each in self._elsewhere], True)

    def shared_state(self) -> dict[str, Any]:
        scalars, own = self.family.scalars(not self._is_known), self.source.param_groups
        inner = {k: v for k, v in self.family.groups().items() if all(v is not g for g in own)}
        return {
            "scalars": {place: scalars[place] for place in sorted(self._changed & scalars.keys())},
            "groups": dict(zip(inner, group_settings(list(inner.values())), strict=True)),
            "states": {
                path: {key: value for key, value in state.items() if isinstance(key, str)}
                for path, state in self.family.states().items()
            },
        }

    def load_shared_state(self, state: dict[str, Any]) -> None:
        for kind, dicts in (("groups", self.family.groups()), ("states", self.family.states())):
            for path in state.get(kind, {}).keys() & dicts.keys():
                dicts[path].update(state[kind][path])
        self.family.set_scalars(state.get("scalars", {}))
        self._changed.update(state.get("scalars", {}))

    def check_can_save(self) -> None:
        if self._first_digests is None:
            return
        for path, now in self._unsaved_digests().items():
            if now != self._first_digests.get(path):
                raise CheckpointError(
                    f"{type(self.source).__name__} keeps tensors of its parameters in `{path}`, "
                    "which a checkpoint would lack. Keep them in `state`. If no step needs them, "
                    "set `optimizer.couples_parameters = False`."
                )

    def close(self) -> None:
        for fragment in self.model.fragments():
            self._state.write(fragment.info.parameter, {})

    def move_state(self, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        for fragment in filter(self._exchange.is_here, self.model.fragments()):
            parameter, device = fragment.info.parameter, move(fragment.master[:0]).device
            self._state.write(parameter, moved(self._state.read(parameter), device))

    def other_tensors(self) -> Iterator[tuple[Category, Tier, torch.Tensor]]:
        for fragment in filter(self._exchange.is_here, self.model.fragments()):
            for value in tree_leaves(self._state.read(fragment.info.parameter)):
                for tensor in inner_tensors(value) if torch.is_tensor(value) else ():
                    yield "optimizer", self.model.optimizer_tier, tensor

    def _fix(self, sharded: list[Fragment], owners_by_id: dict[int, int]) -> dict[Fragment, int]:
        """The owners that balance does not decide."""
        together = sharded if self._couples else []
        if self._couples is None:  # Coupling shows only where a rank has two of a group.
            shared = [each for each in sharded if not each.info.placement.is_local]
            sizes = Counter(each.info.group_index for each in shared)
            largest = max(sizes, key=sizes.__getitem__, default=None)
            together = sorted(shared, key=lambda f: (f.info.group_index != largest, f.info.numel))
            del together[2:]
        fixed = {each: each.info.placement.ranks[0] for each in together}
        kept = {each: owners_by_id.get(id(each.info.parameter), -1) for each in sharded}
        return fixed | {f: rank for f, rank in kept.items() if rank in f.info.placement.ranks}

    def _gather(self, part_of: Callable[[Fragment], torch.Tensor], every: bool) -> Tensors:
        wholes: Tensors = {}
        for batch in self._batches:
            parts = {each: part_of(each) for each in batch if every or each.is_used}
            wholes |= self._exchange.gather(parts, batch[0].master.device)
        return wholes

    def _keep_copies_equal(self, call: str) -> None:
        """Take the first rank's weights if the steps differed, as with random numbers."""
        buckets = (bucket for batch in in_batches(self.model.trained_buckets) for bucket in batch)
        masters = [(b.group, b.store.shard(MASTER)) for b in buckets if b.group.size > 1]
        own = torch.stack([checksum(master) for _, master in masters]).sum() if masters else 0
        if len(set(self.model.order.all_gather_number(call, int(own) % (2**31 - 1)))) > 1:
            for group, master in masters:
                group.broadcast(first := master.to(group.device), group.ranks[0])
                master.copy_(first)

    def _gradients(self, multiplier: float) -> Tensors:
        wholes = self._gather(lambda fragment: fragment.grad, every=False)
        for fragment, flat in wholes.items():  # A hook may read the shards afterwards.
            keeps = self.model.has_step_hooks and fragment not in self._exchange.owners
            wholes[fragment] = flat.to(fragment.master.dtype, copy=keeps)
        if wholes and multiplier != 1:
            ops_for(next(iter(wholes.values())).device).scale(list(wholes.values()), multiplier)
        return wholes

    @contextmanager
    def _showing(self, method: str, weights: Tensors, gradients: Tensors) -> Iterator[None]:
        """Lend these flat tensors. `weights` then has the optimizer's result."""
        own = {each: each.info.unflatten(flat).detach() for each, flat in weights.items()}
        for fragment, flat in gradients.items():
            own[fragment].grad = fragment.info.unflatten(flat)
        others = absent(self._elsewhere)
        watch = None
        if self._couples is None and self._exchange.owners and gradients:
            flats = (*weights.items(), *gradients.items())
            names = {flat: each.info.name for each, flat in flats if each in self._exchange.owners}
            watch = CouplingWatch(self.source, names, others.values())

        contents = {each.info.parameter: tensor for each, tensor in (own | others).items()}
        shown = None if self._uses_positions(method) else {id(each.info.parameter) for each in own}
        self._state.mark_elsewhere([each.info.parameter for each in self._elsewhere], False)
        self.is_lent = True
        try:
            with lent(self.family, contents, shown), watch or nullcontext():
                yield
        finally:
            self.is_lent = False
            self.show_state()
        weights.update({each: each.info.flatten(tensor.detach()) for each, tensor in own.items()})

    def _unsaved_digests(self) -> dict[str, list[int]]:
        """Those of the tensors in attributes that a checkpoint does not have."""
        if self._is_known or self._couples is False:
            return {}
        tables, found = self.family.tables(), {}
        for path, value in self.family.attributes():
            tensors = (each for each in tree_leaves(value) if type(each) is torch.Tensor)
            kept = [each.to_dense() for each in tensors if each.numel() > 1]
            if kept and path not in tables:
                found[path] = digests(list(map(fingerprint, kept)))
        return found

    def _agree(self, call: str, before: dict[Place, Any], failure: Exception | None) -> None:
        """Fail together, or else give every rank the shared values that any has changed."""
        now = self.family.scalars(not self._is_known)
        changes = {k: v for k, v in now.items() if k not in before or repr(v) != repr(before[k])}

        self._changed.update(changes)

        def report() -> None:
            if failure is not None:
                raise failure

        if not self._ranks_differ:
            report()
            return
        self.model.mesh.control(call).run(report)
        # A list is a record of what this rank has stepped.
        changes = {place: value for place, value in changes.items() if not isinstance(value, list)}
        agreed: dict[Place, Any] = {}
        for theirs in self.model.order.all_gather_object(call, changes).values():
            for (path, key), value in theirs.items():
                first = agreed.setdefault((path, key), value)
                if repr(first) != repr(value) and self._couples is not False:
                    where = f"{path.rstrip('.')}.{key}".lstrip(".")
                    raise coupling_error(self.source, f"its `{where}` differs between ranks")
        self.family.set_scalars({k: v for k, v in agreed.items() if k not in changes})
        self._changed.update(agreed)
