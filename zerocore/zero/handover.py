"""Carrying training state into new buckets, which may be cut differently from the old ones."""

from typing import Any, NamedTuple

import torch

from zerocore.zero.optimizer import FragmentState, ShardOptimizer
from zerocore.zero.params import Fragment


class Saved(NamedTuple):
    """Views of an old fragment's state. An old buffer is freed when its last one is dropped."""

    fragment: Fragment
    state: FragmentState
    grad: torch.Tensor | None
    has_state: bool


def save_state(
    optimizer: ShardOptimizer, same_optimizer: bool, same_engine: bool
) -> dict[int, Saved]:
    """What the next buckets may keep, by parameter id. The master weights always pass on."""
    if not same_engine:
        optimizer.flush()
    saved = {}
    for fragment in optimizer.model.fragments():
        state = optimizer.snapshot(fragment)
        if not same_engine:
            state = (
                state.without_zenflow() if same_optimizer else FragmentState(state.master, {}, {})
            )
        grad = fragment.grad if same_engine and fragment.is_used else None
        has_state = same_optimizer and fragment.has_state
        saved[id(fragment.info.parameter)] = Saved(fragment, state, grad, has_state)
    return saved


def restore_state(optimizer: ShardOptimizer, saved: dict[int, Saved]) -> bool:
    """Empty `saved` into a new optimizer, with any state that the script's own has. Collective.

    Returns whether some weights have a wider dtype now, and so have gained bits from the masters.
    """
    has_widened = False
    for fragment in optimizer.model.fragments():
        info, old = fragment.info, saved.pop(id(fragment.info.parameter), None)
        if old and (old.fragment.info.shape, old.fragment.info.numel) == (info.shape, info.numel):
            _restore_saved(optimizer, fragment, old)
            has_widened |= old.fragment.info.dtype.itemsize < info.dtype.itemsize
        if state := optimizer.source.state.pop(info.parameter, None):
            _restore_unsharded(optimizer, fragment, state)
    saved.clear()
    return has_widened


def _restore_saved(optimizer: ShardOptimizer, fragment: Fragment, saved: Saved) -> None:
    old, state = saved.fragment, saved.state

    def recut(own: torch.Tensor) -> torch.Tensor:
        if _is_cut_alike(old, fragment):
            return own
        return fragment.info.flatten(old.all_gather(own))[fragment.elements].clone()

    # Where the new weights are not the old ones, they were edited or came from the first rank.
    master, weights = recut(state.master).to(fragment.master), fragment.master
    is_unchanged = master.to(old.info.flat_dtype).to(fragment.info.flat_dtype) == weights
    master = torch.where(is_unchanged, master, weights)
    elements = {key: recut(state.elements[key]) for key in sorted(state.elements)}
    optimizer.restore(fragment, FragmentState(master, elements, state.shared))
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
    elements = {
        key: torch.empty_like(fragment.master).copy_(info.flatten(value)[fragment.elements])
        for key, value in tensors.items()
        if key != "step" and value.shape == info.shape
    }
    shared = {key: value for key, value in state.items() if key not in elements}
    optimizer.restore(fragment, FragmentState(fragment.master, elements, shared))
    fragment.is_restored = True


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
