"""Small training runs with every kind of state, and reading that state back. For the ranks."""

import contextlib
import copy
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import Block, adamw, config_for
from zerocore.data import RepeatingLoader

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 10, "loss_scale_window": 2}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ZENFLOW = OFFLOAD | {"zenflow": {"topk_ratio": 0.25, "update_interval": 2, "overlap_step": True}}


class Counter(nn.Module):
    """A buffer that differs between ranks, and extra state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
        self.calls = 0
        zerocore.mark_local(self, only_buffers=True)

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().to(self.mean.dtype).mean(0), 0.5)
        return x - self.mean.to(x.dtype) + 0.01 * self.calls

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Zoo(nn.Module):
    """Tied, frozen, unused, scalar and empty parameters, with dropout."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.counter = Counter()
        self.blocks = nn.ModuleList([Block(), Block().requires_grad_(False)])
        self.unused = nn.Linear(3, 5)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.nothing = nn.Parameter(torch.empty(0, 4))
        self.head = nn.Linear(8, 8, bias=False)
        self.head.weight = self.stem.weight

    def forward(self, x):
        x = self.counter(self.stem(x.to(self.gain.dtype)))
        for block in self.blocks:
            x = nn.functional.dropout(block(x), 0.2)
        return self.head(x) * self.gain


def decaying(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4, 5], gamma=0.7)


@contextlib.contextmanager
def started(config, seed=0, make_model=Zoo, make_optimizer=adamw, scheduler=decaying, **arguments):
    """An engine with a shuffled loader. Another `seed` gives other weights and generators."""
    torch.manual_seed(seed)
    model = make_model()
    engine, *_ = zerocore.initialize(
        model=model,
        optimizer=make_optimizer and make_optimizer(model.parameters()),
        lr_scheduler=scheduler,
        training_data=torch.linspace(-9, 9, 44 * 8, device="cpu").sin().view(44, 8),
        config=config,
        **arguments,
    )
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(100 * seed + dist.get_rank())
    engine.batches = RepeatingLoader(engine.training_dataloader)
    yield engine
    engine.destroy()


def train(engine, micro_steps):
    losses = []
    for _ in range(micro_steps):
        x = next(engine.batches).to(engine.device) + random.random() + np.random.rand()
        loss = engine(x).float().square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def weights_of(engine):
    """The parameters as forward sees them."""
    with zerocore.zero.GatheredParameters(list(engine.module.parameters())):
        return {name: p.detach().cpu().clone() for name, p in engine.module.named_parameters()}


def state_of(engine):
    """All that does not depend on the shape of the job, read from the live fragments."""
    state = {"steps": engine.global_steps, "samples": engine.global_samples, "lr": engine.get_lr()}
    for fragment in engine.train_state.model.fragments():
        own = engine.train_state.optimizer.snapshot(fragment)
        for key, flat in {"master": own.master, **own.elements}.items():
            state[fragment.info.name, key] = fragment.all_gather(flat).cpu()
        state.update({(fragment.info.name, key): copy.deepcopy(v) for key, v in own.shared.items()})
    trained = {fragment.info.name for fragment in engine.train_state.model.fragments()}
    frozen = {name: w.float() for name, w in weights_of(engine).items() if name not in trained}
    return state | frozen


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def save_trained(folder, config=None, steps=3, **arguments):
    """Train, save, and return the state that was saved."""
    with started(config or config_for(2)) as engine:
        train(engine, steps)
        engine.save_checkpoint(folder, **arguments)
        return state_of(engine)


def loaded_state(folder, config=None, **arguments):
    with started(config or config_for(2), seed=1) as engine:
        engine.load_checkpoint(folder, **arguments)
        return state_of(engine)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
