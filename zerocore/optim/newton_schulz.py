"""Muon's orthogonalisation: five rounds of X <- (a + b XX' + c (XX')^2) X.

It brings the singular values near 1. The polynomial depends on X only through the Gram matrix XX',
which is the smaller of the two, so the "gram" method iterates on that and keeps the product of the
factors. Rounding adds up faster that way, so it takes fp16, and starts afresh after two rounds.
"""

import math

import torch

_A, _B, _C = 3.4445, -4.7750, 2.0315
_ROUNDS = {"standard": (1, 1, 1, 1, 1), "gram": (2, 3)}  # Between two products with X.
_DTYPES = {"standard": torch.bfloat16, "gram": torch.float16}
# Rows. Below that the further calls cost more than they save. The GPU's is an estimate.
_MIRRORED_FROM_ON_CPU, _MIRRORED_FROM_ON_GPU = 384, 4096


def as_matrices(shape: torch.Size) -> tuple[int, int, int]:
    """The count, rows and columns. A convolution's filters are the rows of one matrix."""
    if len(shape) == 4:
        return 1, shape[0], math.prod(shape[1:])
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def cost(shape: torch.Size, method: str) -> int:
    """The multiplications that `orthogonalize` takes, with symmetric products counted in full."""
    return min(_cost(shape, _ROUNDS[each]) for each in (method, "standard"))


def orthogonalize(
    tensor: torch.Tensor, method: str, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """By default the arithmetic is in 16 bits, except on the CPU, where most are slow at that."""
    rounds = min(_ROUNDS["standard"], _ROUNDS[method], key=lambda each: _cost(tensor.shape, each))
    count, rows, columns = as_matrices(tensor.shape)
    x = tensor.reshape(count, rows, columns).to(torch.promote_types(tensor.dtype, torch.float32))
    x = x.mT if rows > columns else x
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    x = x.to(dtype or (x.dtype if x.is_cpu else _DTYPES[method]))
    for length in rounds:
        x = _product_of_factors(_symmetric_product(x, x.mT), length) @ x
    return (x.mT if rows > columns else x).reshape(tensor.shape)


def _product_of_factors(gram: torch.Tensor, rounds: int) -> torch.Tensor:
    """What that many rounds multiply X by."""
    factor = _symmetric_product(gram, gram, plus=gram, beta=_B, alpha=_C)
    factor.diagonal(dim1=1, dim2=2).add_(_A)
    if rounds == 1:
        return factor
    gram = _symmetric_product(_symmetric_product(factor, gram), factor)
    return _symmetric_product(_product_of_factors(gram, rounds - 1), factor)


def _symmetric_product(
    left: torch.Tensor,
    right: torch.Tensor,
    plus: torch.Tensor | None = None,
    beta: float = 0,
    alpha: float = 1,
) -> torch.Tensor:
    """`baddbmm` for a symmetric result, whose lower left quarter is a copy of the upper right."""
    count, size, _ = left.shape
    out = left.new_empty(count, size, size) if plus is None else plus.clone()
    if size < (_MIRRORED_FROM_ON_CPU if left.is_cpu else _MIRRORED_FROM_ON_GPU):
        return torch.baddbmm(out, left, right, beta=beta, alpha=alpha, out=out)
    first, second = slice(size // 2), slice(size // 2, size)
    for rows, columns in ((first, slice(size)), (second, second)):
        block = out[:, rows, columns]
        torch.baddbmm(block, left[:, rows], right[..., columns], beta=beta, alpha=alpha, out=block)
    out[:, second, first] = out[:, first, second].mT
    return out


def _cost(shape: torch.Size, rounds: tuple[int, ...]) -> int:
    count, rows, columns = as_matrices(shape)
    short, long = sorted((rows, columns))
    return count * short**2 * sum(2 * long + (4 * length - 3) * short for length in rounds)
