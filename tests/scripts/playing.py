"""Playing one script on an engine and on plain PyTorch, and comparing. It runs on the ranks.

A script is a function of a `Player`. What it passes to `log` must be equal too.
"""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import Net, assert_same_weights, engine_for, plain_loss, seeded, sgd


class Player:
    def __init__(self, model, optimizer, gas):
        self.model, self.optimizer, self.gas = model, optimizer, gas
        self.index, self.logs = 0, {}
        self.kept = {}  # For the script's own objects.

    @property
    def is_boundary(self):
        return (self.index + 1) % self.gas == 0

    @property
    def is_first(self):
        """The reference takes the same branches as this rank, so that their logs match."""
        return dist.get_rank() == 0

    def log(self, value):
        label = f"{len(self.logs)}: {sys._getframe(1).f_code.co_name} in micro-batch {self.index}"
        self.logs[label] = torch.as_tensor(value).detach().clone().cpu().double()

    def train(self, micro_batches, between=lambda: None):
        for _ in range(micro_batches):
            self.backward()
            between()
            self.step()


class Plain(Player):
    """One process, which runs each rank's micro-batch in turn."""

    def __init__(self, model, optimizer, gas, clipping):
        super().__init__(model, optimizer, gas)
        self.clipping, self.is_mid_window = clipping, False

    def backward(self, factor=1, ranks=None, after_forward=lambda: None):
        size = dist.get_world_size()
        losses = [plain_loss(self.model, rank, self.index) for rank in ranks or range(size)]
        after_forward()
        for loss in losses:
            (loss * factor / (self.gas * size)).backward()
        self.is_mid_window = not self.is_boundary

    def failed_backward(self, layer):
        for rank in range(dist.get_world_size()):
            with failing(layer):
                self.backward(ranks=[rank])
        self.is_mid_window = False

    def step(self):
        if self.is_boundary:
            listed = [each for group in self.optimizer.param_groups for each in group["params"]]
            norm = nn.utils.clip_grad_norm_(listed, self.clipping or 1e30)
            self.optimizer.step()
            self.log(norm)
            self.optimizer.zero_grad()
        self.index += 1

    def zero_grad(self, owner, **options):
        if not self.is_mid_window:
            {"optimizer": self.optimizer, "head": self.model.head}.get(
                owner, self.model
            ).zero_grad()

    def editing(self, parameters):
        return contextlib.nullcontext()

    reading = contextlib.nullcontext

    def save(self, folder):
        state = self.model.state_dict(), self.optimizer.state_dict(), self.index, self.is_mid_window
        self._saved = copy.deepcopy((*state, [each.grad for each in self.model.parameters()]))

    def load(self, folder):
        weights, state, self.index, self.is_mid_window, gradients = copy.deepcopy(self._saved)
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(state)
        for parameter, gradient in zip(self.model.parameters(), gradients, strict=True):
            parameter.grad = gradient


class Engine(Player):
    def __init__(self, engine, calls_engine=True):
        gas = engine.gradient_accumulation_steps()
        super().__init__(engine.module, engine.optimizer.optimizer, gas)
        self.engine, self.calls_engine = engine, calls_engine

    def backward(self, factor=1, ranks=None, after_forward=lambda: None):
        if ranks is None or dist.get_rank() in ranks:
            loss = plain_loss(self.engine, dist.get_rank(), self.index) * factor
            after_forward()
            self.engine.backward(loss) if self.calls_engine else self.engine.scale(loss).backward()

    def failed_backward(self, layer):
        with failing(layer):
            self.backward()

    def step(self):
        self.engine.step()
        if self.is_boundary:
            self.log(self.engine.get_global_grad_norm())
        self.index += 1

    def zero_grad(self, owner, **options):
        others = {"engine": self.engine, "optimizer": self.optimizer, "head": self.model.head}
        others.get(owner, self.model).zero_grad(**options)

    def editing(self, parameters):
        return zerocore.zero.GatheredParameters(list(parameters), modifier_rank=0)

    def reading(self):
        return zerocore.zero.GatheredParameters(self.model.parameters())

    def save(self, folder):
        self.engine.save_checkpoint(folder, "only")
        self._saved_index = self.index

    def load(self, folder):
        self.engine.load_checkpoint(folder, "only")
        self.index = self._saved_index


@contextlib.contextmanager
def failing(layer):
    """A block whose backward raises when it reaches `layer`'s output."""

    def mark(module, args, output):
        output.register_hook(lambda _: 1 / 0)

    with layer.register_forward_hook(mark), pytest.raises(ZeroDivisionError):
        yield


def check_script(
    script, settings, make_optimizer=sgd, make_model=Net, calls_engine=True, rtol=1e-4
):
    reference = seeded(make_model)
    gas, clipping = settings["gradient_accumulation_steps"], settings.get("gradient_clipping", 1.0)
    plain = Plain(reference, make_optimizer(reference.parameters()), gas, clipping)
    script(plain)
    with engine_for(seeded(make_model), settings, make_optimizer) as engine:
        player = Engine(engine, calls_engine)
        script(player)
        torch.testing.assert_close(player.logs, plain.logs, rtol=rtol, atol=rtol / 10)
        assert_same_weights(engine.module, reference, rtol=rtol, atol=rtol / 10)
