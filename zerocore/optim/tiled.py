"""Adam and the element-wise optimizers on state that is on the disk; see Note [Tiles]."""

import copy
from typing import Any

import torch

from zerocore.op_builder import AdamSegment, ops_for
from zerocore.op_builder.split_master import follow_edits
from zerocore.optim.adam import MOMENTS, ShardAdam, adam_settings
from zerocore.optim.adapter import ElementwiseAdapter, Piece
from zerocore.zero.disk.slots import slots_of, take_slot
from zerocore.zero.disk.tiles import Tile, used_tiles
from zerocore.zero.optimizer import stored_state
from zerocore.zero.params import Fragment
from zerocore.zero.store import GRAD, MASTER, PARAM, scales_name, state_name

_MOMENTS = [state_name(key) for key in MOMENTS]
_SCALES = [scales_name(name) for name in _MOMENTS]


class TiledAdam(ShardAdam):
    """The fused op, on a tile at a time."""

    def update(self, multiplier: float) -> None:
        used = list(self.model.used_fragments())
        new = {fragment for fragment in used if not fragment.state}
        for fragment in new:
            fragment.state.update(step=0, **{key: stored_state(fragment, key) for key in MOMENTS})
        for fragment in used:
            fragment.state["step"] = int(fragment.state["step"]) + 1

        for tile in used_tiles(self.model, lambda tile: tile.fragments[0].bucket.store.declared):
            for group, fragments in self.by_group(tile.fragments):
                if segments := [_segment(tile, each, each in new) for each in fragments]:
                    ops = ops_for(segments[0].master.device)
                    ops.adam(segments, adam_settings(group), multiplier)
            tile.write_back()


class TiledAdapter(ElementwiseAdapter):
    """Calls the optimizer's `step` once for each tile."""

    def update(self, multiplier: float) -> None:
        # Each part of a fragment starts from the same counts, and from none of the new state.
        before = {each: (slots_of(each), dict(each.state)) for each in self.model.used_fragments()}

        def names(tile: Tile) -> list[str]:
            slots = (name for each in tile.fragments for name in before[each][0].values())
            return [GRAD, MASTER, PARAM, *slots]

        for tile in used_tiles(self.model, names):
            pieces = {each: _piece(tile, each, *before[each]) for each in tile.fragments}
            self.step_pieces(pieces, multiplier)
            for fragment, piece in pieces.items():
                _keep(tile, fragment, piece)
            tile.write_back()


def _weight(tile: Tile, fragment: Fragment) -> torch.Tensor | None:
    return tile.part(PARAM, fragment) if MASTER in fragment.bucket.store.declared else None


def _segment(tile: Tile, fragment: Fragment, is_new: bool) -> AdamSegment:
    is_8_bit = _SCALES[0] in fragment.bucket.store.declared
    moments = [tile.part(name, fragment) for name in _MOMENTS + _SCALES * is_8_bit]
    for moment in moments if is_new else ():
        moment.zero_()
    return AdamSegment(
        tile.part(MASTER, fragment),
        tile.part(GRAD, fragment),
        moments[0],
        moments[1],
        _weight(tile, fragment),
        fragment.state["step"],
        scales=(moments[2], moments[3]) if is_8_bit else None,
        start=tile.first_element(fragment),
    )


def _piece(tile: Tile, fragment: Fragment, slots: dict[str, str], state: dict[str, Any]) -> Piece:
    master = tile.part(MASTER, fragment)
    if (weight := _weight(tile, fragment)) is not None:
        follow_edits(master, weight)
    own = {
        key: tile.part(slots[key], fragment) if key in slots else copy.deepcopy(value)
        for key, value in state.items()
    }
    return Piece(master, tile.part(GRAD, fragment).to(master.dtype), own)


def _keep(tile: Tile, fragment: Fragment, piece: Piece) -> None:
    """Put the result of a step into the tile, and the fragment's counts into its state."""
    if (weight := _weight(tile, fragment)) is not None:
        weight.copy_(piece.master)
    slots = slots_of(fragment)
    for key, value in piece.state.items():
        if torch.is_tensor(value) and value.shape == piece.master.shape:
            tile.part(slots.get(key) or take_slot(fragment, key), fragment).copy_(value)
        else:
            fragment.state[key] = value
