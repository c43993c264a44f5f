"""Trading "my tokens, all heads" for "all tokens, my heads" around attention, and back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zerocore.errors import UnsupportedError, UsageError


class _AllToAll(torch.autograd.Function):
    """Sends row r to rank r. That is its own inverse, and so its own backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, rows = group, rows.contiguous()
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _AllToAll.apply(gradient, ctx.group), None


def check_heads(heads: int, key_heads: int, size: int) -> None:
    """Raise unless each of `size` ranks can have whole heads."""
    if heads % size or (key_heads % size and size % key_heads):
        raise UsageError(
            f"{heads} query heads with {key_heads} key/value head(s) on a rank do not fit a "
            f"sequence-parallel size of {size}. It must divide the first number, and divide the "
            "second or be a multiple of it."
        )


def gather_sequence(
    query: Tensor, key: Tensor, value: Tensor, group: dist.ProcessGroup
) -> list[Tensor]:
    """From [batch, own tokens, heads, size] to [batch, all tokens, own heads, size], at once."""
    size = group.size()
    check_heads(query.shape[2], key.shape[2], size)
    if key.shape[1] != query.shape[1]:
        raise UnsupportedError(
            f"Attention got {query.shape[1]} queries and {key.shape[1]} keys, as it does with a "
            "key/value cache. Generate in eval mode, having registered with disable_in_eval=True."
        )
    if (copies := size // key.shape[2]) > 1:
        key, value = (each.repeat_interleave(copies, dim=2) for each in (key, value))
    tensors = query, key, value
    parts = [each.unflatten(2, (size, -1)).flatten(3).movedim(2, 0) for each in tensors]
    whole = _AllToAll.apply(torch.cat(parts, -1), group).movedim(0, 1).flatten(1, 2)
    pieces = whole.split([each.shape[-1] for each in parts], -1)
    return [
        piece.unflatten(-1, (-1, each.shape[-1])).to(each.dtype)
        for piece, each in zip(pieces, tensors, strict=True)
    ]


def scatter_sequence(output: Tensor, group: dist.ProcessGroup) -> Tensor:
    """From [batch, all tokens, own heads, ...] to [batch, own tokens, heads, ...]."""
    rows = output.unflatten(1, (group.size(), -1)).movedim(1, 0)
    return _AllToAll.apply(rows, group).movedim(0, 2).flatten(2, 3)


def check_same_shape(shape: torch.Size, device: torch.device, group: dist.ProcessGroup) -> None:
    """Raise on all ranks unless they have as many samples and tokens."""
    own = torch.tensor(shape, device=device)
    dist.all_gather(shapes := [torch.empty_like(own) for _ in range(group.size())], own, group)
    if len(set(map(tuple, listed := torch.stack(shapes).tolist()))) > 1:
        raise UsageError(
            f"The ranks that split a sequence have inputs of the shapes {listed}. Pad it to a "
            f"multiple of {group.size()} tokens, as UlyssesSPDataLoaderAdapter does."
        )


class DistributedAttention(nn.Module):
    """Runs `local_attention(query, key, value, ...)` on all tokens and this rank's heads."""

    def __init__(
        self,
        local_attention: Any,
        sequence_process_group: dist.ProcessGroup,
        scatter_idx: int = 2,
        gather_idx: int = 0,
        sp_stream: Any = None,
        num_kv_heads: int | None = None,
        validate_shards: bool = False,
    ) -> None:
        super().__init__()
        if scatter_idx != 2:
            raise UnsupportedError(f"scatter_idx is {scatter_idx}. Put the heads in dimension 2.")
        self.local_attn, self.spg = local_attention, sequence_process_group
        self._gather_idx, self._validates = gather_idx, validate_shards

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch_dim_idx: int | None = None,
        rotary_pos_emb: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Tensors are [batch, tokens, heads, size], or tokens first if `batch_dim_idx` is 1."""
        if rotary_pos_emb is not None:
            raise UnsupportedError(
                "DistributedAttention takes no rotary_pos_emb. Rotate the query and the key "
                "before the call, by their positions in the whole sequence."
            )
        batch = 1 - self._gather_idx if batch_dim_idx is None else batch_dim_idx
        if self._validates:
            check_same_shape(query.shape[:2], query.device, self.spg)
        query, key, value = (each.movedim(batch, 0) for each in (query, key, value))
        whole = (each.movedim(0, batch) for each in gather_sequence(query, key, value, self.spg))
        output = self.local_attn(*(each.contiguous() for each in whole), *args, **kwargs)
        return scatter_sequence(output.movedim(batch, 0), self.spg).movedim(0, batch).contiguous()
