"""Making a trace on the CPU keep the tensors that a GPU's kernels would.

Two ops differ by much. A GPU's attention is fused, so it never holds the matrix of scores, and its
dropout keeps a mask of one byte for each element.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from zerocore.torch_internals import scoped_library


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """A block in which CPU tensors, which must be fake, take those kernels."""
    with scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _fused_attention, "AutogradCPU")
        library.impl("dropout", _fused_dropout, "AutogradCPU")
        yield


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    aten = torch.ops.aten
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype)
    if query.dim() == 4 and enable_gqa and attn_mask is None and query.dtype.itemsize == 2:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal)[0]
    if query.dim() == 4 and key.shape[:2] == query.shape[:2]:
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return aten._scaled_dot_product_efficient_attention(
            query, key, value, bias, True, dropout_p, is_causal
        )[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=enable_gqa
    )[0]


def _fused_dropout(values: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(values, p, True)[0] if train and p > 0 else values
