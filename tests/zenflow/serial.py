"""ZenFlow on whole tensors in one process, with no worker: what the engine must equal."""

import math

import torch


class Matrix:
    """A parameter as rows x columns, with both sides' state in tensors of that shape."""

    def __init__(self, value):
        self.shape = value.shape
        rows = value.flatten(1) if value.ndim > 1 else value.reshape(-1, 1)
        self.master = rows.detach().float().clone()
        self.m, self.v, self.total = (torch.zeros_like(self.master) for _ in range(3))
        self.selected = torch.zeros(self.master.shape[1], dtype=torch.bool)
        self.count = {"host": 0, "device": 0}
        self.pending, self.used, self.a, self.u = None, False, 0.0, 0.0

    def adam(self, side, columns, g, group, n=1):
        """The columns' new master, as after `n` steps. Their moments are updated in place."""
        self.count[side] += n
        (b1, b2), t, lr = group["betas"], self.count[side], n * group["lr"]
        w, g = self.master[:, columns], g[:, columns]
        if group["decoupled_weight_decay"]:
            w = w * (1 - lr * group["weight_decay"])
        else:
            g = g + group["weight_decay"] * w
        m = self.m[:, columns] = b1**n * self.m[:, columns] + (1 - b1**n) * g
        v = self.v[:, columns] = b2**n * self.v[:, columns] + (1 - b2**n) * n * g * g
        return w - lr * (m / (1 - b1**t)) / ((v / (1 - b2**t)).sqrt() + group["eps"])

    def land(self):
        if self.pending is not None:
            self.master[:, ~self.selected], self.pending = self.pending, None

    def select(self, g, ratio, betas):
        if not self.selected.any():
            self.count["device"] = self.count["host"]
        scores = g.double().square().sum(0).tolist()
        ranking = sorted(
            range(len(scores)), key=lambda c: 1 if math.isnan(scores[c]) else -scores[c]
        )
        chosen = torch.zeros_like(self.selected)
        chosen[ranking[: max(1, math.floor(ratio * len(scores)))]] = True
        host, device = self.count["host"], self.count["device"]
        moves = [(chosen & ~self.selected, host, device), (self.selected & ~chosen, device, host)]
        for columns, t_from, t_to in moves:
            for moment, beta in zip((self.m, self.v), betas, strict=True):
                moment[:, columns] *= (1 - beta**t_to) / (1 - beta**t_from) if t_from else 1
        self.selected = chosen


class SerialZenFlow:
    """`groups` gives each parameter's optimizer settings, which may change between steps."""

    def __init__(self, parameters, groups, settings):
        self.matrices = {name: Matrix(value) for name, value in parameters.items()}
        self.groups, self.settings = groups, settings
        self.steps = self.length = 0
        self.window_lengths = []

    def weights(self):
        return {name: each.master.view(each.shape) for name, each in self.matrices.items()}

    def step(self, gradients):
        """An applied step, on the unscaled and clipped gradients of the used parameters."""
        settings = self.settings
        since_warm_up = self.steps - settings["full_warm_up_rounds"]
        selects = since_warm_up >= 0 and since_warm_up % settings["select_interval"] == 0
        if selects:
            self.flush()
        self.steps += 1
        self.length += 1
        votes = []
        for name, each in self.matrices.items():
            g = gradients.get(name, torch.zeros_like(each.master)).view_as(each.master)
            group = self.groups[name]
            if selects:
                each.select(g, settings["topk_ratio"], group["betas"])
            if name in gradients:
                each.total, each.used = each.total + g, True
                if each.selected.any():
                    each.master[:, each.selected] = each.adam("device", each.selected, g, group)
            if each.selected.any() and not each.selected.all():
                norms = g.double().norm(dim=0)
                each.a += norms[each.selected].mean().item()
                each.u += norms[~each.selected].mean().item()
                votes.append(each.u >= each.a / self.length)
        if since_warm_up < 0:
            self.flush()
        elif settings["update_interval"] == "auto":
            if sum(votes) >= settings["auto_ratio"] * len(votes) or self.length == 16:
                self.close_window(land=not settings["overlap_step"])
        elif self.length == settings["update_interval"]:
            self.close_window(land=not settings["overlap_step"])

    def close_window(self, land):
        for name, each in self.matrices.items():
            each.land()
            if each.used:
                mean = each.total / self.length
                n = self.length if self.settings.get("compensate_interval") else 1
                each.pending = each.adam("host", ~each.selected, mean, self.groups[name], n)
            each.total, each.used, each.a, each.u = torch.zeros_like(each.total), False, 0.0, 0.0
            if land:
                each.land()
        self.window_lengths += [self.length] * (self.length > 0)
        self.length = 0

    def flush(self):
        self.close_window(land=True)
