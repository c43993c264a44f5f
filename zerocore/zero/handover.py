"""Carrying training state into new buckets, which may be cut differently from the old ones."""

import io
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from zerocore.op_builder import SplitMaster
from zerocore.zero.optimizer import FragmentState, ShardOptimizer
from zerocore.zero.params import Fragment, ParamInfo, joined


class Saved(NamedTuple):
    """Views of an old fragment's state. An old buffer is freed when its last one is dropped."""

    fragment: Fragment
    master: torch.Tensor | SplitMaster | None
    elements: dict[str, torch.Tensor]
    shared: dict[str, Any]
    grad: torch.Tensor | None
    has_state: bool
    owner: int | None  # Of `elements` and `shared`, if only one rank has them.


def save_state(
    optimizer: ShardOptimizer, infos: Iterable[ParamInfo], same_optimizer: bool, same_engine: bool
) -> dict[int, Saved]:
    """What buckets for `infos` may keep, by parameter id. The master weights always pass on."""
    optimizer.adopt_state_edits()
    if not same_engine:
        optimizer.flush()
    saved, trained = {}, {id(info.parameter): info for info in infos if info.is_trained}
    for fragment in optimizer.model.fragments():
        old, new = fragment.info, trained.get(id(fragment.info.parameter))
        if new is None or (new.shape, new.numel) != (old.shape, old.numel):
            continue
        state = optimizer.snapshot(fragment)
        if not same_engine:
            bare = FragmentState(state.stored_master, {}, {})
            state = state.without_zenflow() if same_optimizer else bare
        # A view of the weights themselves would keep a second copy of all of them alive.
        has_master = fragment.weight is not None or fragment.bucket.store.is_split
        is_weight = not has_master and new.dtype == old.dtype
        saved[id(old.parameter)] = Saved(
            fragment,
            None if is_weight else state.stored_master,
            state.elements,
            state.shared,
            fragment.grad if same_engine and fragment.is_used else None,
            has_state=same_optimizer and fragment.has_state,
            owner=optimizer.owner_of(fragment) if same_optimizer else None,
        )
    return saved


def restore_state(optimizer: ShardOptimizer, saved: dict[int, Saved]) -> bool:
    """Empty `saved` into a new optimizer, with any state that the script's own has. Collective.

    Returns whether some weights have a wider dtype now, and so have gained bits from the masters.
    """
    has_widened = False
    for fragment in optimizer.model.fragments():
        info = fragment.info
        fragment.bucket.store.master(fragment.index)  # Made only now, as the old ones are freed.
        unsharded = optimizer.take_unsharded_state(fragment)
        if old := saved.pop(id(info.parameter), None):
            _restore_saved(optimizer, fragment, old)
            has_widened |= old.fragment.info.dtype.itemsize < info.dtype.itemsize
        if unsharded:
            _restore_unsharded(optimizer, fragment, unsharded)
    optimizer.show_state()
    return has_widened


def _restore_saved(optimizer: ShardOptimizer, fragment: Fragment, saved: Saved) -> None:
    old, master = saved.fragment, fragment.master

    def recut(own: torch.Tensor) -> torch.Tensor:
        if _is_cut_alike(old, fragment):
            return own
        return fragment.info.flatten(old.all_gather(own))[fragment.elements].clone()

    if saved.master is not None:
        # Where the new weights are not the old ones, they were edited or came from the first rank.
        before = recut(joined(saved.master)).to(master)
        is_unchanged = before.to(old.info.flat_dtype).to(fragment.info.flat_dtype) == master
        master = torch.where(is_unchanged, before, master)
    elements, shared, owner = saved.elements, saved.shared, optimizer.owner_of(fragment)
    if saved.owner is None and owner is None:
        elements = {key: recut(elements[key]) for key in sorted(elements)}
    elif saved.owner is None:
        elements = {
            key: old.info.flatten(old.all_gather(elements[key])) for key in sorted(elements)
        }
    elif saved.owner != owner:
        elements, shared = _broadcast(old, (elements, shared), saved.owner)
    optimizer.restore(fragment, FragmentState(master, elements, shared))
    fragment.is_restored = saved.has_state
    if saved.grad is not None:
        fragment.bucket.grad_shard.mark_used(fragment.index)
        fragment.grad.copy_(recut(saved.grad))


def _restore_unsharded(
    optimizer: ShardOptimizer, fragment: Fragment, state: dict[str, Any]
) -> None:
    info = fragment.info
    tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
    if info.numel and any(value.ndim and not value.numel() for value in tensors.values()):
        return  # It was made for a parameter that zero.Init had emptied.
    master, here = fragment.master, optimizer.state_range(fragment) or slice(0)
    flats = {
        k: info.flatten(v)[here] for k, v in tensors.items() if k != "step" and info.is_like(v)
    }
    elements = {
        key: flat.to(master.device, master.dtype if flat.is_floating_point() else None, copy=True)
        for key, flat in flats.items()
    }
    shared = {key: value for key, value in state.items() if key not in elements}
    optimizer.restore(fragment, FragmentState(master, elements, shared))
    fragment.is_restored = True


def _broadcast(fragment: Fragment, value: Any, source: int) -> Any:
    """The tensors and plain values that rank `source` has, on the host of each of the bucket's."""
    group, buffer = fragment.bucket.group, io.BytesIO()
    torch.save(value, buffer)
    data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).to(group.device)
    length = torch.tensor([len(data)], device=group.device)
    group.broadcast(length, source)
    if group.order.rank != source:
        data = data.new_empty(int(length))
    group.broadcast(data, source)
    return torch.load(io.BytesIO(data.cpu().numpy().data), "cpu", weights_only=True)


def _is_cut_alike(first: Fragment, second: Fragment) -> bool:
    """Whether every rank has the same elements in both. All ranks get the same answer."""
    plans = first.bucket.plan, second.bucket.plan
    if plans[0].sharding.optimizer_shards == plans[1].sharding.optimizer_shards == 1:
        return True
    first_cut, second_cut = (
        (plan.sharding, plan.numel, plan.spans[fragment.index])
        for plan, fragment in zip(plans, (first, second), strict=True)
    )
    return first_cut == second_cut
