"""Keeping on the disk the state of an optimizer that makes its own tensors.

Its keys are not known beforehand, so a bucket declares numbered buffers, or *slots*. Each
per-element value of a fragment's state is a view of one of them.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from zerocore.zero.disk.view import DiskView, in_memory
from zerocore.zero.params import Fragment
from zerocore.zero.store import GRAD, Tier, slot_name, state_name


def slots_of(fragment: Fragment) -> dict[str, str]:
    """The buffer of each key of its state that is in a slot."""
    store, found = fragment.bucket.store, {}
    for name in itertools.takewhile(store.declared.__contains__, map(slot_name, itertools.count())):
        own = store.fragments(name)[fragment.index]
        found.update({key: name for key, value in fragment.state.items() if _is_same(value, own)})
    return found


def take_slot(fragment: Fragment, key: str) -> str:
    """Make a key's value a view of a free slot, which is uninitialized. Returns its name."""
    store, taken = fragment.bucket.store, slots_of(fragment).values()
    name = next(each for each in map(slot_name, itertools.count()) if each not in taken)
    if name not in store.declared:  # The script has changed the optimizer's settings.
        like = store.declared[GRAD]
        store.declare(name, like._replace(dtype=fragment.master.dtype, category="optimizer"))
    fragment.state[key] = store.fragments(name)[fragment.index]
    return name


def move_to_slots(fragment: Fragment) -> None:
    """Put its per-element state on the disk, if that is the optimizer's tier."""
    store = fragment.bucket.store
    if store.tier(GRAD) is not Tier.DISK:
        return
    placed = slots_of(fragment)
    for key, value in list(fragment.state.items()):
        is_placed = key in placed or state_name(key) in store.declared
        if not is_placed and fragment.is_per_element(value) and value.is_floating_point():
            take_slot(fragment, key)
            fragment.state[key].copy_(value)


@contextmanager
def state_in_memory(fragment: Fragment) -> Iterator[None]:
    """A block in which its state is ordinary tensors, which may be changed and added to."""
    for key, value in fragment.state.items():
        fragment.state[key] = in_memory(value)
    yield
    move_to_slots(fragment)


def _is_same(value: object, own: torch.Tensor) -> bool:
    return (
        isinstance(value, DiskView)
        and isinstance(own, DiskView)
        and (value.extent, value.storage_offset()) == (own.extent, own.storage_offset())
    )
