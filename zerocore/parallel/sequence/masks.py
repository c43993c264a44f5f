"""Which tokens of a whole sequence attend to which, in the form that each kernel takes."""

from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from zerocore.parallel.sequence.exchange import check_same_shape


class WholeSequences:
    """One forward's positions and padding, gathered once for all its layers."""

    def __init__(self, positions: Tensor, mask: Tensor | None, group: dist.ProcessGroup) -> None:
        check_same_shape(positions.shape, positions.device, group)
        kept = torch.ones_like(positions) if mask is None else mask.to(positions)
        own = torch.stack([positions, kept])
        dist.all_gather(parts := [torch.empty_like(own) for _ in range(group.size())], own, group)
        self.positions, kept = torch.cat(parts, -1)
        self.group, self.uses = group, 0
        self._kept = kept.bool()
        # A document begins wherever a real token's position does not follow a real one's.
        restarts = (self.positions.diff() <= 0) & self._kept[:, 1:] & self._kept[:, :-1]
        self._documents = pad(restarts.cumsum(-1), (1, 0))
        self._is_padded, self._is_packed = torch.stack([~kept.all(), restarts.any()]).tolist()
        self._masks: dict[tuple[str, bool, int | None], Any] = {}

    def mask(self, kernel: str, is_causal: bool, window: int | None) -> Any:
        """The `attention_mask` for transformers' function of that name."""
        key = kernel, is_causal, window
        if key not in self._masks:
            self._masks[key] = self._make(*key)
        return self._masks[key]

    @cached_property
    def flash_keywords(self) -> dict[str, Any]:
        """The bounds of documents and of runs of padding. Positions would serve only one row."""
        if not self._is_packed:
            return {}
        runs = self._documents + pad(self._kept.diff().cumsum(-1), (1, 0))
        begins = pad(runs.diff(), (1, 0), value=1).flatten()
        bounds = pad(begins, (0, 1), value=1).nonzero().flatten().int()
        longest = int(bounds.diff().max())
        by_name = {"cu_seq_lens": bounds, "max_length": longest}
        return {f"{name}_{side}": value for name, value in by_name.items() for side in "qk"}

    def _make(self, kernel: str, is_causal: bool, window: int | None) -> Any:
        (batch, length), device = self.positions.shape, self.positions.device

        def attends(sample: Tensor, _: Any, query: Tensor, key: Tensor) -> Tensor:
            documents = self._documents
            allowed = (documents[sample, query] == documents[sample, key]) & self._kept[sample, key]
            allowed = allowed & (key <= query) if is_causal else allowed
            return allowed & ((query - key).abs() < window) if window else allowed

        if kernel == "flex_attention":
            from torch.nn.attention.flex_attention import create_block_mask

            return create_block_mask(attends, batch, None, length, length, device)
        if kernel != "sdpa":  # Flash attention takes either padding or documents.
            return self._kept if self._is_padded and not self._is_packed else None
        if not (self._is_padded or self._is_packed or (window and window < length)):
            return None
        samples, tokens = torch.arange(batch, device=device), torch.arange(length, device=device)
        return attends(samples.view(-1, 1, 1, 1), None, tokens[:, None], tokens)
