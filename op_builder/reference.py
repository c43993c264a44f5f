"""The ops in plain torch: their definition, and the fallback where no kernel applies."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from zerocore.op_builder import rounding
from zerocore.op_builder.columns import Columns
from zerocore.op_builder.interface import AdamSegment, AdamSettings, Ops, Part, Probe, Unpacked
from zerocore.op_builder.quantized import Quantized
from zerocore.op_builder.split_master import SplitMaster, follow_edits

# Elements at a time, which bounds the temporaries however large a shard is.
_PIECE = 1 << 22


def ops(device: torch.device) -> Ops:
    squares = functools.partial(sum_squares, device=device)
    return Ops(squares, scale, adam, accumulate, pack, Columns())


@torch.no_grad()
def sum_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of all elements' squares, as a float64 scalar on `device`."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for tensor in tensors:
        for (piece,) in _pieces(tensor.reshape(-1)):
            total += piece.double().square().sum()
    return total


@torch.no_grad()
def scale(tensors: Sequence[Tensor], multiplier: float) -> None:
    """Multiply in place."""
    for tensor in tensors:
        tensor.mul_(multiplier)


@torch.no_grad()
def adam(segments: Sequence[AdamSegment], settings: AdamSettings, grad_multiplier: float) -> None:
    """One step of torch.optim.Adam or AdamW on `grad * grad_multiplier`, then the 16-bit copy."""
    for segment in segments:
        if (length := len(segment.master)) <= _PIECE:
            _adam(segment, settings, grad_multiplier)
            continue
        for start in range(0, length, _PIECE):
            _adam(segment.cut(start, start + _PIECE), settings, grad_multiplier)


def _adam(segment: AdamSegment, settings: AdamSettings, grad_multiplier: float) -> None:
    if (result := segment.result) is not None:
        apart = segment._replace(master=segment.master.clone(), result=None)
        _adam(apart, settings, grad_multiplier)
        result.copy_(apart.master)
        return
    step_size, root_correction = settings.corrections(segment.step)
    stored: list[Tensor | Quantized] = [segment.master, segment.exp_avg, segment.exp_avg_sq]
    if segment.scales is not None:
        stored[1:] = map(Quantized, (segment.exp_avg, segment.exp_avg_sq), segment.scales)
    weight, split = segment.weight, None
    if weight is not None and segment.ties is not None:
        split = SplitMaster(weight, segment.master, segment.ties)
        stored[0] = split.join()
    master, exp_avg, exp_avg_sq = wide = [*map(_widened, stored)]
    if weight is not None and not split and settings.adopt_weight_edits:
        follow_edits(master, weight)

    grad = segment.grad.to(master.dtype) * grad_multiplier
    if settings.weight_decay and settings.decoupled:
        master.mul_(1 - settings.steps * settings.lr * settings.weight_decay)
    elif settings.weight_decay:
        grad.add_(master, alpha=settings.weight_decay)
    beta1, beta2 = settings.beta1**settings.steps, settings.beta2**settings.steps
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=settings.steps * (1 - beta2))
    denominator = exp_avg_sq.sqrt().div_(root_correction).add_(settings.eps)
    master.addcdiv_(exp_avg, denominator, value=-step_size)

    _round_back(stored, wide, rounding.noise_seed(segment.start, segment.step))
    if split:
        split.write(master)
    elif weight is not None:
        weight.copy_(master)


def _widened(stored: Tensor | Quantized) -> Tensor:
    if isinstance(stored, Quantized):
        return stored.decode()
    return stored.float() if stored.dtype is torch.bfloat16 else stored


def _round_back(stored: Sequence[Tensor | Quantized], wide: Sequence[Tensor], seed: int) -> None:
    """Store those of the master and the two moments that were widened."""
    factors = rounding.MASTER_FACTOR, rounding.MOMENT_FACTOR, rounding.MOMENT_FACTOR
    for target, values, factor in zip(stored, wide, factors, strict=True):
        if isinstance(target, Quantized):
            target.write(values, rounding.noise_for(values, seed, factor))
        elif target is not values:
            target.copy_(rounding.to_bfloat16(values, rounding.noise_for(values, seed, factor)))


@torch.no_grad()
def accumulate(total: Tensor, parts: Sequence[Part], overwrite: bool) -> Probe:
    """`total += parts[0] + parts[1] + ...`, or `=` with `overwrite`.

    The parts are summed from left to right in fp32 (float64 if any tensor is), then added to
    `total`, which is rounded once. A part may be `total` itself. The probe is of unpacked parts.
    """
    probe: Probe = 0.0
    packed = []
    for part in parts:
        if isinstance(part, Unpacked):
            packed.append(total.new_zeros(total.numel(), dtype=part.dtype))
            probe = probe + 0 * pack(packed[-1], part.offsets, part.sources, part.multiplier)
        else:
            packed.append(part)
    _add_up(total, packed, overwrite)
    return probe


def _add_up(total: Tensor, parts: Sequence[Tensor], overwrite: bool) -> None:
    if not parts:
        if overwrite:
            total.zero_()
        return
    dtype = torch.float64 if torch.float64 in (total.dtype, parts[0].dtype) else torch.float32
    for total_piece, first, *others in _pieces(total.view(-1), *(p.reshape(-1) for p in parts)):
        subtotal = first.to(dtype, copy=True) if others else first
        for other in others:
            subtotal += other
        if overwrite:
            total_piece.copy_(subtotal)
        else:
            total_piece += subtotal


@torch.no_grad()
def pack(
    flat: Tensor, offsets: Sequence[int], sources: Sequence[Tensor], multiplier: float
) -> Tensor:
    """Write each source, row-major and times `multiplier`, into `flat` at its offset.

    Returns a probe of the sources. The number of kernels does not grow with their number, except
    from one 16-bit format to the other.
    """
    pairs = [
        (flat[offset : offset + source.numel()], source.reshape(-1))
        for offset, source in zip(offsets, sources, strict=True)
        if source.numel()
    ]
    if not pairs:
        return flat.new_zeros(())
    targets, values = map(list, zip(*pairs, strict=True))
    wide = torch.promote_types(values[0].dtype, flat.dtype)
    if wide != flat.dtype:  # Scale first, or the cast might overflow, or round a second time.
        scaled = torch._foreach_mul([each.to(wide) for each in values], multiplier)
        torch._foreach_copy_(targets, scaled)
    else:
        torch._foreach_copy_(targets, values)
        # On the CPU this op would round a plain number to the targets' dtype.
        exact = torch.tensor(multiplier, dtype=torch.float64, device="cpu")
        torch._foreach_mul_(targets, exact if flat.device.type == "cpu" else multiplier)
    return torch.stack(torch._foreach_norm(values, math.inf)).amax()


def _pieces(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Cut flat tensors of one length at the same places."""
    if tensors[0].numel() <= _PIECE:
        return iter([tensors])
    return zip(*(tensor.split(_PIECE) for tensor in tensors), strict=True)
