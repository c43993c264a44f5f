"""Training with the engine and with the serial reference side by side. It runs on the ranks."""

import contextlib
import copy
import math
import random
import time

import torch
import torch.distributed as dist
from torch import nn

from tests.parity import batch, config_for, engine_for, full_weights
from tests.zenflow.serial import SerialZenFlow
from zerocore.zero.store import PARAM

SETTINGS = {
    "topk_ratio": 0.25,
    "update_interval": 3,
    "select_strategy": "step",
    "select_interval": 8,
    "auto_ratio": 0.99,
    "full_warm_up_rounds": 2,
    "overlap_step": True,
}
PRECISIONS = {
    "fp32": {},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}},
    "fp16-static": {"fp16": {"enabled": True, "loss_scale": 16}},
    "bf16": {"bf16": {"enabled": True}},
    "bf16-opt-out": {"bf16": {"enabled": True, "check_grad_overflow": False}},
}
#: Stages, and whether the weights are offloaded too.
PLACEMENTS = [(1, False), (2, False), (3, False), (3, True)]
SHAPES = {"wide": (5, 23), "tall": (19, 4), "kernel": (3, 2, 2, 3), "bias": (21,), "gain": ()}
EXACT = {"rtol": 0, "atol": 0, "equal_nan": True}
CLOSE = {"rtol": 1e-5, "atol": 2e-6, "equal_nan": True}


def zenflow_config(stage=2, offload_param=False, gas=1, zenflow=None, **top_level):
    zero = {"offload_optimizer": {"device": "cpu"}, "zenflow": SETTINGS | (zenflow or {})}
    if offload_param:
        zero["offload_param"] = {"device": "cpu"}
    return config_for(stage, gas, zero, **top_level)


class Probe(nn.Module):
    """Its gradients are its inputs, so they are the same in every precision."""

    def __init__(self, shapes=SHAPES):
        super().__init__()
        for index, (name, shape) in enumerate(shapes.items()):
            value = batch(0, index, math.prod(shape)).view(shape)
            self.register_parameter(name, nn.Parameter((value * 8).round() / 8))

    def forward(self, gradients):
        return sum((getattr(self, name).float() * g).sum() for name, g in gradients.items())


def gradients_at(step, shapes=SHAPES):
    """Small multiples of 3/4, which 1 to 3 ranks can average exactly in 16 bits."""
    gradients = {}
    for index, (name, shape) in enumerate(shapes.items()):
        noise = batch(index, step + 10, math.prod(shape)).view(shape)
        gradients[name] = (noise * 2).round().clamp(-5, 5) * 0.75
    return gradients


def share_of(gradients):
    """This rank's gradients. They differ among ranks, and their mean is `gradients`."""
    offset = (2 * dist.get_rank() - dist.get_world_size() + 1) * 0.75
    return {name: g + offset for name, g in gradients.items()}


def two_groups(parameters):
    first, *others = parameters
    groups = [
        {"params": [first], "lr": 0.02, "betas": (0.8, 0.95), "decoupled_weight_decay": False},
        {"params": others},
    ]
    return torch.optim.Adam(
        groups, lr=0.01, eps=1e-3, weight_decay=0.1, decoupled_weight_decay=True
    )


def shrinking_rate(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def probe_engine(config, model=None):
    return engine_for(model or Probe(), config, two_groups, lr_scheduler=shrinking_rate)


def train(engine, steps, gradients_of=gradients_at):
    for step in steps:
        for _ in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(share_of(gradients_of(step))))
            engine.step()


def slow_down(engine, seed):
    """Give the worker's threads something else to do first, at random."""
    chance, worker = random.Random(seed * 7 + dist.get_rank()), engine.train_state.optimizer.worker
    for start in (worker.add_up, worker.update):
        pause = chance.choice([0, 0, 0.002, 0.02])
        start(lambda pause=pause: time.sleep(pause))


class Pair:
    """An engine, and the reference that follows it."""

    def __init__(self, engine, config, start):
        self.engine, self.clipping = engine, config.get("gradient_clipping", 1.0)
        names = {id(parameter): name for name, parameter in engine.module.named_parameters()}
        groups = engine.optimizer.param_groups  # The reference steps first, at the same rate.
        by_name = {names[id(p)]: group for group in groups for p in group["params"]}
        self.serial = SerialZenFlow(start, by_name, config["zero_optimization"]["zenflow"])

    def step_reference(self, gradients):
        norm = math.sqrt(sum(g.double().square().sum() for g in gradients.values()))
        clips = self.clipping and math.isfinite(norm)
        factor = min(1, self.clipping / (norm + 1e-6)) if clips else 1
        self.serial.step({name: g * factor for name, g in gradients.items()})

    def step(self, gradients):
        self.step_reference(gradients)
        train(self.engine, [0], lambda _: gradients)

    def assert_same_weights(self):
        """Compare what forward reads. Unlike a getter, this does not wait for the worker."""
        for bucket in self.engine.train_state.model.buckets:
            for index, info in enumerate(bucket.plan.infos):
                actual = bucket.read(index).to(self.engine.device, torch.float32)
                rounding = {"rtol": max(CLOSE["rtol"], torch.finfo(info.dtype).eps)}
                expected = self.serial.weights()[info.name]
                torch.testing.assert_close(actual, expected, **CLOSE | rounding)

    def assert_same_masters(self):
        torch.testing.assert_close(full_weights(self.engine.module), self.serial.weights(), **CLOSE)

    def flush(self):
        self.engine.flush()
        self.serial.flush()
        self.assert_same_weights()
        self.assert_same_masters()


@contextlib.contextmanager
def pair_for(config, model=None):
    model = model or Probe()
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    with probe_engine(config, model) as engine:
        yield Pair(engine, config, start)


def whole_state(engine):
    """A copy of all that this rank's optimizer knows, and of the learning rates."""
    optimizer, fragments = engine.train_state.optimizer, engine.train_state.model.fragments()
    states = {fragment.info.name: vars(optimizer.snapshot(fragment)) for fragment in fragments}
    weights = [each.store[PARAM] for each in engine.train_state.model.buckets]
    return copy.deepcopy([states, weights, optimizer.shared_state(), engine.get_lr()])
