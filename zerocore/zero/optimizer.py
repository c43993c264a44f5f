"""What the engine needs from an optimizer. zerocore/optim has the ones that exist."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch

from zerocore.errors import UsageError
from zerocore.op_builder.split_master import SplitMaster, follow_edits
from zerocore.torch_internals import step_hooks
from zerocore.zero.disk.slots import move_to_slots
from zerocore.zero.params import Fragment, ParamInfo, joined
from zerocore.zero.plan import BucketPlan
from zerocore.zero.state_view import StateView, plain_state
from zerocore.zero.store import MASTER, PARAM_COPY, Buffer, Category, Tier, state_name

if TYPE_CHECKING:
    from zerocore.zero.bucket import Bucket
    from zerocore.zero.model import ShardedModel

# ZenFlow's keys in a saved state, which any other optimizer must be able to load.
ZENFLOW_PREFIX = "zenflow."
PENDING_MASTER = "zenflow.pending"  # The master weights after an update that has not landed.
WINDOW_SUM = "zenflow.window_sum"  # The gradients that have yet to become one.


@dataclass
class FragmentState:
    """All that an optimizer knows of one fragment, in a form that does not depend on the cut."""

    stored_master: torch.Tensor | SplitMaster
    elements: dict[str, torch.Tensor]  # Flat, for the elements in `ShardOptimizer.state_range`.
    shared: dict[str, Any]  # Anything else. It is equal on all ranks, unless one owns the state.

    @property
    def master(self) -> torch.Tensor:
        """The master weights as one tensor, which is a new copy each time if they are split."""
        return joined(self.stored_master)

    def without_zenflow(self) -> "FragmentState":
        """As plain Adam would have it, once the pending update has landed."""
        elements, shared = (
            {key: v for key, v in state.items() if not str(key).startswith(ZENFLOW_PREFIX)}
            for state in (self.elements, self.shared)
        )
        master = self.elements.get(PENDING_MASTER, self.stored_master)
        return FragmentState(master, elements, shared)


class ShardOptimizer(ABC):
    """Updates fragments. Its settings are in `source.param_groups`, and its state on the fragments.

    It never looks at norms or overflow: it is called only for a step that is to be applied.
    """

    def __init__(self, source: torch.optim.Optimizer, model: "ShardedModel") -> None:
        self.source = source  # The script's own optimizer, or the one that the config describes.
        self.model = model

    @abstractmethod
    def update(self, multiplier: float) -> None:
        """Step each used fragment on `multiplier` times its gradient, and write its weight."""

    def script_hooks(self) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
        """The script's hooks that run before `source.step`, and those that run after it."""
        hooks = [list(filter(_is_the_scripts, each.values())) for each in step_hooks(self.source)]
        return hooks[0] + hooks[1], hooks[2] + hooks[3]

    def owner_of(self, fragment: Fragment) -> int | None:
        """The one rank that has all of the parameter's state. None if each has its fragment's."""
        return None

    def state_range(self, fragment: Fragment) -> slice | None:
        """The parameter's elements that this rank has the state of. None if another owns it."""
        if (owner := self.owner_of(fragment)) is None:
            return fragment.elements
        return slice(0, fragment.info.numel) if owner == self.model.mesh.rank else None

    def snapshot(self, fragment: Fragment) -> FragmentState:
        """The fragment's state now, with no word to other ranks. Its tensors may be live ones."""
        if fragment.weight is not None:
            follow_edits(fragment.master, fragment.weight)
        elements = {key: v for key, v in fragment.state.items() if fragment.is_per_element(v)}
        shared = {key: value for key, value in fragment.state.items() if key not in elements}
        return FragmentState(fragment.stored_master, elements, shared)

    def restore(self, fragment: Fragment, state: FragmentState) -> None:
        """Take over a state, with its tensors, and write this rank's part of the weights.

        No peer may be reading weights meanwhile, and `model.all_gather_params` must follow.
        """
        state = state.without_zenflow()
        write_master(fragment, state.master)
        fragment.state = dict(state.shared)
        for key, value in state.elements.items():
            stored = stored_state(fragment, key)
            if stored is not None:
                fragment.state[key] = stored.copy_(value)
            else:  # The fused Adam may have saved it in 16 bits.
                like = fragment.master
                fragment.state[key] = value.to(like if value.is_floating_point() else like.device)
        move_to_slots(fragment)

    def take_unsharded_state(self, fragment: Fragment) -> dict[Any, Any]:
        """Remove and return what the script's optimizer had for the parameter before the engine."""
        return plain_state(self.source).pop(fragment.info.parameter, {})

    def adopt_state_edits(self) -> None:
        """Take over what the script has done to `source.state`; see Note [Viewing the state]."""
        state: Any = self.source.state
        if not isinstance(state, StateView):  # The script has assigned another dict.
            assigned, self.source.state = state, defaultdict(dict)
            state = StateView.install(self.source)
            state.clear()
            state.update(assigned)
        state.adopt_edits()

    def adopt_loaded_state(self) -> None:
        """The same after `source.load_state_dict`, whose tensors may be on any device."""
        self.adopt_state_edits()

    def show_state(self) -> None:
        """Have `source.state` show the state as it is now."""
        StateView.install(self.source).refresh()

    def write_state(self, fragment: Fragment, key: str, value: torch.Tensor) -> None:
        """Replace one of the `elements` of the fragment's snapshot."""
        self.snapshot(fragment).elements[key].copy_(value)

    def owned_state(self, fragment: Fragment, key: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A copy of one of an owner's `elements`, and on that rank the original. Collective."""
        owner, group, info = self.owner_of(fragment), fragment.bucket.group, fragment.info
        assert owner is not None
        own = self.snapshot(fragment).elements.get(key)
        # The last element says whether there are any.
        flat = torch.zeros(info.numel + 1, dtype=fragment.master.dtype, device=group.device)
        if own is not None:
            flat[:-1], flat[-1] = own, 1
        group.broadcast(flat, owner)
        if not flat[-1]:
            raise UsageError(f"{info.name} has no per-element optimizer state {key!r}.")
        return info.unflatten(flat[:-1]), own

    def shared_state(self) -> dict[str, Any]:
        """State that belongs to no fragment. It is equal on all ranks."""
        return {}

    def load_shared_state(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take what `shared_state` gave, which may be empty."""

    def check_can_save(self) -> None:  # noqa: B027
        """Raise if there is state that the snapshots and `shared_state` lack."""

    def discard_pending(self) -> None:  # noqa: B027
        """Begin a load, by forgetting the work that has not landed."""

    def flush(self) -> None:  # noqa: B027
        """Land all pending work in the weights. Collective."""

    def flush_for_destroy(self) -> None:  # noqa: B027
        """The same, unless the job is failing or over."""

    def flushed_master(self, fragment: Fragment) -> torch.Tensor | None:
        """The master weights as `flush` would leave them, or None if it would not change them."""
        return None

    def with_pending(self, fragment: Fragment, weights: torch.Tensor) -> torch.Tensor:
        """The whole parameter's `weights` as `flush` would leave them. One rank may ask alone."""
        return weights

    def close(self) -> None:  # noqa: B027
        """Let go of what is not in the stores or on the fragments."""

    def move_state(self, move: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Follow the stores to their new tier. `move` takes along what is in none of them."""
        for fragment in self.model.fragments():
            for key, value in fragment.state.items():
                if fragment.is_per_element(value):
                    stored = stored_state(fragment, key)
                    fragment.state[key] = move(value) if stored is None else stored

    def other_tensors(self) -> Iterator[tuple[Category, Tier, torch.Tensor]]:
        """What it holds outside the stores, for a memory report."""
        for fragment in self.model.fragments():
            for key, value in fragment.state.items():
                if torch.is_tensor(value) and stored_state(fragment, key) is None:
                    yield "optimizer", self.model.optimizer_tier, value

    def by_group(
        self, fragments: Iterable[Fragment]
    ) -> list[tuple[dict[str, Any], list[Fragment]]]:
        """Each parameter group, with those of `fragments` that are in it."""
        members: list[list[Fragment]] = [[] for _ in self.source.param_groups]
        for fragment in fragments:
            members[fragment.info.group_index or 0].append(fragment)
        return list(zip(self.source.param_groups, members, strict=True))


class OptimizerFactory(Protocol):
    """Makes the ShardOptimizer for each set of buckets that a model builds."""

    source: torch.optim.Optimizer

    @property
    def tier(self) -> Tier:
        """Where the optimizer's state lives."""

    def check_placements(self, infos: Sequence[ParamInfo]) -> None:
        """Refuse parameters that lie where the optimizer cannot update them."""

    def check(self) -> None:
        """Refuse parameter groups that cannot run on fragments, before the model is touched."""

    def declare_buffers(self, plan: BucketPlan) -> dict[str, Buffer]:
        """A bucket's buffers, with those of the optimizer's state."""

    def build(self, model: "ShardedModel") -> ShardOptimizer:
        """An optimizer without state."""

    def find_change(self, built: ShardOptimizer) -> str | None:
        """Why another must be built, in words."""


def stored_state(fragment: Fragment, key: str) -> torch.Tensor | None:
    """The fragment's part of the store's buffer for this key of the state, if it has one."""
    store, name = fragment.bucket.store, state_name(key)
    return store.fragments(name)[fragment.index] if name in store.declared else None


@contextmanager
def writing_masters(buckets: Iterable["Bucket"]) -> Iterator[None]:
    """A block that updates whole master weights. They have any edits, and the weights follow."""
    stores = [bucket.store for bucket in buckets if MASTER in bucket.store.declared]
    for store in stores:
        follow_edits(store[MASTER], store.shard(PARAM_COPY))
    yield
    for store in stores:
        store.shard(PARAM_COPY).copy_(store[MASTER])


def write_master(fragment: Fragment, values: torch.Tensor) -> None:
    """Set the fragment's master weights, and the weights beside them."""
    if isinstance(master := fragment.stored_master, SplitMaster):
        master.write(values)
    else:
        master.copy_(values)
        if fragment.weight is not None:
            fragment.weight.copy_(master)


def _is_the_scripts(hook: Callable[..., Any]) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith("zerocore.")
