"""Optimizers that zerocore does not know, each with one habit of real ones."""

import contextlib

import torch
from torch import optim


def with_gradients(optimizer):
    for group in optimizer.param_groups:
        yield from ((group, p) for p in group["params"] if p.grad is not None)


class SignMomentum(optim.Optimizer):
    """It expects a gradient on every parameter, assigns `.data`, and its groups have no rate."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["mean"] = 0.5 * state.get("mean", 0) + parameter.grad
                parameter.data = parameter.data - 0.01 * state["mean"].tanh()


class Factored(optim.Optimizer):
    """It factors only large matrices, and keeps state of many types in many places."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "count": 0})
        self.calls, self.totals = 0, {}
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["floor"] = 1e-3

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.param_groups[0]["count"] += 1
        self.state["clock"] = self.state.get("clock", 0.0) + 0.5
        for group, parameter in with_gradients(self):
            state, square = self.state[parameter], parameter.grad.square()
            if parameter.ndim == 2 and parameter.numel() > 100:
                rows, columns = state.get("factors", (0, 0))
                state["factors"] = rows, columns = rows + square.mean(1), columns + square.mean(0)
                square = rows.outer(columns) / (rows.mean() + 1e-9)
            state["signs"] = (parameter.grad > 1).to(torch.uint8) + state.get("signs", 1)
            self.totals[parameter] = total = 0.5 * self.totals.get(parameter, 0) + parameter.grad
            rate = group["lr"] * self.calls / group["count"] ** 2 / self.state["clock"]
            parameter -= rate * total / (square + state["floor"]).sqrt() / state["signs"]


class ByPosition(optim.Optimizer):
    """Each parameter's rate comes from its place in the group, and from an attribute."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            parameter.lr_scale = 1 + index % 3

    @torch.no_grad()
    def step(self, closure=None):
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            if parameter.grad is not None:
                parameter -= 0.1 * 0.9**index * parameter.lr_scale * parameter.grad


class Wrapper(optim.Optimizer):
    """Its inner optimizers have their own groups and state."""

    def __init__(self, parameters):
        parameters = list(parameters)
        super().__init__(parameters, {})
        self.inner = [
            optim.Adafactor([p for p in parameters if p.ndim > 1], lr=0.01),
            optim.AdamW([p for p in parameters if p.ndim < 2], lr=0.01, eps=1e-3, foreach=True),
        ]

    def step(self, closure=None):
        for inner in self.inner:
            inner.step()
            inner.param_groups[0]["lr"] *= 0.9


class Averaging(optim.SGD):
    """Its methods move the weights to their average and back."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.is_training = True

    @torch.no_grad()
    def step(self, closure=None):
        if not self.is_training:
            raise RuntimeError("Call train() first.")
        super().step()
        for _, parameter in with_gradients(self):
            state = self.state[parameter]
            state["average"] = state.get("average", parameter).lerp(parameter, 0.3)

    def train(self, mode=True):
        if mode != self.is_training:
            for parameter, state in self.state.items():
                parameter.data, state["average"] = state["average"], parameter.data
        self.is_training = mode

    @contextlib.contextmanager
    def zeroed(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["kept"] = parameter.detach().clone()
            parameter.detach().zero_()
        yield
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().copy_(self.state[parameter].pop("kept"))


class Normalized(optim.SGD):
    """It divides by the norm of all gradients, as a tensor."""

    def step(self, closure=None):
        gradients = [p.grad for _, p in with_gradients(self)]
        torch._foreach_div_(gradients, torch.nn.utils.get_total_norm(gradients))
        super().step()


class NormalizedInPython(optim.SGD):
    """The same with numbers, which leaves no trace in a tensor or in the state."""

    def step(self, closure=None):
        norm = sum(p.grad.square().sum().item() for _, p in with_gradients(self)) ** 0.5
        for _, parameter in with_gradients(self):
            parameter.grad /= norm
        super().step()


class LearntRate(optim.Optimizer):
    """One step size, which starts at 1e-6 and grows with sums from the step before."""

    def __init__(self, parameters):
        super().__init__(parameters, {"size": 1e-6})

    @torch.no_grad()
    def step(self, closure=None):
        total = 0
        for group, parameter in with_gradients(self):
            parameter -= group["size"] * parameter.grad
            total += parameter.grad.abs().sum().item()
        self.param_groups[0]["size"] += 0.01 * total
