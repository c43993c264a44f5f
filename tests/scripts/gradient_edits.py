"""What a script may do with `.grad` between backward and step. Each takes a `Player`."""

import copy
import io

import torch
import torch.distributed as dist
from torch import nn

from tests.parity import batch


def gradients(run):
    return [p.grad for p in run.model.parameters() if p.grad is not None]


def with_gradients(run):
    return [p for p in run.model.parameters() if p.grad is not None]


# Edits, which all ranks make


def clip_norm(run):
    run.log(nn.utils.clip_grad_norm_(run.model.parameters(), 0.05))


def clip_largest(run):
    run.log(nn.utils.clip_grad_norm_(run.model.blocks.parameters(), 0.01, "inf", foreach=True))


def clip_each(run):
    for parameter in with_gradients(run):
        run.log(nn.utils.clip_grad_norm_(parameter, 0.03, norm_type=1))


def clip_value(run):
    nn.utils.clip_grad_value_(run.model.parameters(), 0.01)


def clip_value_together(run):
    if gradients(run):
        nn.utils.clip_grad_value_(run.model.parameters(), 0.02, foreach=True)


def scale_through_data(run):
    for parameter in with_gradients(run)[::2]:
        parameter.grad.data.div_(3)
        parameter.grad *= 2


def mask_and_add_noise(run):
    for index, gradient in enumerate(gradients(run)[:5]):
        gradient.mul_(batch(0, index, gradient.shape[-1]) > 0)
        gradient.add_(batch(1, index, *gradient.shape), alpha=0.01)


def edit_rows(run):
    if (gradient := run.model.head.weight.grad) is not None:
        gradient[1] = 0
        gradient[[0, 2], :3] *= 2
        column = gradient.T[5]
        gradient.neg_()
        column.add_(0.1)
        run.log(column)


def centralize(run):
    for gradient in gradients(run):
        if gradient.ndim == 2:
            torch.sub(gradient, gradient.mean(1, keepdim=True), out=gradient)


def assign(run):
    for parameter in with_gradients(run)[-4:]:
        parameter.grad = parameter.grad.sign() * 0.01
    for parameter in with_gradients(run)[:1]:
        parameter.grad.data = parameter.grad.flip(0)


def drop_some(run):
    run.model.head.weight.grad = None
    del run.model.blocks[0].up.bias.grad


def drop_and_assign(run):
    run.model.stem.bias.grad = None
    run.model.stem.bias.grad = batch(0, 0, 8) / 100
    run.model.stem.bias.grad.mul_(2)


def average_again(run):
    for gradient in gradients(run)[:2]:
        dist.all_reduce(gradient)
        gradient /= dist.get_world_size()


EDITS = [
    *(clip_norm, clip_largest, clip_each, clip_value, clip_value_together, scale_through_data),
    *(mask_and_add_noise, edit_rows, centralize, assign, drop_some, drop_and_assign, average_again),
]


# Reads, which any rank may make alone


def read_norms(run):
    run.log([gradient.norm().item() for gradient in gradients(run)])
    run.log([gradient.detach().data.norm(3).item() for gradient in gradients(run)])


def read_by_clipping(run):
    run.log(nn.utils.clip_grad_norm_(run.model.parameters(), float("inf")))


def read_elements(run):
    if found := gradients(run):
        run.log(torch.cat([gradient.view(-1) for gradient in found]))
        run.log([found[0].abs().max().item(), found[-1].isfinite().all().item()])


def read_by_copying(run):
    for gradient in gradients(run)[:2]:
        file = io.BytesIO()
        torch.save(gradient, file)
        run.log(torch.load(io.BytesIO(file.getvalue())))
        run.log(copy.deepcopy(gradient))
        run.log(gradient.tolist())
        run.log(gradient.cpu().numpy().copy())


def read_which(run):
    run.log([parameter.grad is None for parameter in run.model.parameters()])


READS = [read_norms, read_by_clipping, read_elements, read_by_copying, read_which]
