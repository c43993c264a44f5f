"""Training a model with the engine and with plain PyTorch, and comparing. It runs on the ranks."""

import contextlib
import copy
import functools
import os
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import zerocore
from zerocore.comm import communicators
from zerocore.comm.collectives import Collectives
from zerocore.utils import safe_get_full_fp32_param

STAGES = (0, 1, 2, 3)
#: Values of `same_host_transport`: shared memory, and what several nodes get.
TRANSPORTS = (True, False)
_STATE, _WEIGHTS = {"offload_optimizer": {"device": "cpu"}}, {"offload_param": {"device": "cpu"}}
#: Each kind of offload, as a stage and keys of `zero_optimization`.
OFFLOADS = [(1, _STATE), (2, _STATE), (3, _STATE), (3, _STATE | _WEIGHTS), (3, _WEIGHTS)]
#: Every stage, without and with offload.
PLACEMENTS = [(stage, {}) for stage in STAGES] + OFFLOADS


def config_for(stage, gas=1, zero=None, **top_level):
    """A config whose buckets are so small that a toy model is really sharded."""
    return {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": gas,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 150,
            "stage3_param_persistence_threshold": 0,
            **(zero or {}),
        },
        **top_level,
    }


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    # A large eps, or Adam would turn the rounding error of a zero gradient into a full step.
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, weight_decay=0.1)


def batch(rank, index, *shape):
    generator = torch.Generator().manual_seed(1000 * index + rank)
    values = torch.randn(shape or (4, 8), generator=generator, device="cpu")
    return values.to(zerocore.get_accelerator().device())


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 13)
        self.down = nn.Linear(13, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x.to(self.stem.weight.dtype))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def plain_loss(model, rank, index):
    return model(batch(rank, index)).float().square().mean()


def seed(value):
    """torch.manual_seed, without the milliseconds that it spends on absent devices."""
    torch.default_generator.manual_seed(value)
    zerocore.get_accelerator().manual_seed(value)


def seeded(make_model):
    seed(0)
    return make_model()


@contextlib.contextmanager
def engine_for(model, config, make_optimizer=sgd, **arguments):
    optimizer = make_optimizer(model.parameters()) if make_optimizer else None
    engine, *_ = zerocore.initialize(model=model, optimizer=optimizer, config=config, **arguments)
    yield engine
    engine.destroy()


def subgroup(rank_lists):
    """This rank's process group among these. It is made once, as the ranks serve many tests."""
    return _subgroup(tuple(map(tuple, rank_lists)))


@functools.cache
def _subgroup(rank_lists):
    return dist.new_subgroups_by_enumeration(list(map(list, rank_lists)))[0]


def mpu_of(**rank_lists):
    """`mpu_of(data=[[0, 1], [2, 3]])` has `get_data_parallel_group`."""
    groups = {f"get_{name}_parallel_group": subgroup(each) for name, each in rank_lists.items()}
    return types.SimpleNamespace(**{name: lambda g=group: g for name, group in groups.items()})


def gpu_collectives():
    """A block in which CPU ranks without the same-host transport call what GPU ranks would."""
    return mock.patch.object(communicators, "GlooCollectives", Collectives)


def on_hosts(count):
    """A block in which NCCL, and so the engine, would take the ranks for those of several hosts."""
    host = dist.get_rank() * count // dist.get_world_size()
    return mock.patch.dict(os.environ, NCCL_HOSTID=f"host-{host}")


def _widened(parameter):
    is_16_bit = parameter.dtype in (torch.float16, torch.bfloat16)
    return parameter.detach().float() if is_16_bit else parameter.detach()


def full_weights(model):
    """Each parameter's fp32 value, by name."""
    weights = {}
    for name, parameter in model.named_parameters():
        master = safe_get_full_fp32_param(parameter)
        weights[name] = _widened(parameter).clone() if master is None else master
    return weights


def train_reference(model, loss_of, optimizer, steps, gas=1, clipping=1.0, after_step=None):
    """One process runs every rank's micro-batches in turn. Returns own losses, and norms."""
    size, losses, norms = dist.get_world_size(), [], []
    for step in range(steps):
        for index in range(step * gas, (step + 1) * gas):
            for rank in range(size):
                seed(100 * index + rank)
                loss = loss_of(model, rank, index)
                (loss / (gas * size)).backward()
                if rank == dist.get_rank():
                    losses.append(loss.item())
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), clipping or 1e30).item())
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step()
    return losses, norms


def train_engine(engine, loss_of, steps, backward=None, first_step=0):
    gas, rank, losses, norms = engine.gradient_accumulation_steps(), dist.get_rank(), [], []
    for index in range(first_step * gas, (first_step + steps) * gas):
        seed(100 * index + rank)
        loss = loss_of(engine, rank, index)
        backward(engine, loss) if backward else engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        if (index + 1) % gas == 0:
            norms.append(engine.get_global_grad_norm().item())
    return losses, norms


def assert_same_weights(model, reference, **tolerance):
    expected = {name: _widened(parameter) for name, parameter in reference.named_parameters()}
    tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(full_weights(model), expected, **tolerance)


def assert_nothing_gathered(engine):
    for bucket in engine.train_state.model.buckets:
        if bucket.plan.sharding.reshards:
            assert [info.name for info in bucket.plan.infos if info.parameter.numel()] == []


def check_parity(
    make_model, config, loss_of=plain_loss, make_optimizer=sgd, steps=3, backward=None, init=False
):
    """Assert that loss, norm and weights equal PyTorch's. `loss_of(model, rank, batch_index)`."""
    reference = seeded(make_model)
    start = copy.deepcopy(reference.state_dict())
    gas, clipping = config["gradient_accumulation_steps"], config.get("gradient_clipping", 1.0)
    optimizer = make_optimizer(reference.parameters())
    expected = train_reference(reference, loss_of, optimizer, steps, gas, clipping)
    assert any(not torch.equal(start[name], p) for name, p in reference.named_parameters())

    with zerocore.zero.Init(enabled=init):
        model = seeded(make_model)
    with engine_for(model, config, make_optimizer) as engine:
        actual = train_engine(engine, loss_of, steps, backward)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
        assert_nothing_gathered(engine)
        assert_same_weights(model, reference)
