"""Telling whether a tensor was edited, even through `.data`, without keeping a copy of it."""

from collections.abc import Sequence

import torch
import xxhash

_COLUMNS = 509  # A prime, so that moving whole rows of a matrix changes the sums.


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Sums of a dense tensor's bytes. It takes one pass, and does not wait for the device."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # A lone element counts as contiguous with any stride.
    flat = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    # The last bytes stay as they are, since an edit to all elements may cancel in the sums.
    rows = max(len(flat) // _COLUMNS - 1, 0)
    body, tail = flat[: rows * _COLUMNS], flat[rows * _COLUMNS :]
    return torch.cat([body.view(rows, _COLUMNS).sum(0, dtype=torch.uint8), tail])


def digests(fingerprints: Sequence[torch.Tensor]) -> list[int]:
    """A number for each, after one wait for the device."""
    if not fingerprints:
        return []
    joined = torch.cat([each.to(fingerprints[0].device) for each in fingerprints]).cpu()
    parts = joined.split([len(each) for each in fingerprints])
    return [xxhash.xxh3_64_intdigest(part.numpy().data) for part in parts]
