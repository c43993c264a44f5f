"""Writes the DeepSpeed checkpoints in data/, with the losses that DeepSpeed went on to have.

It needs DeepSpeed, which must not find the repository's root on `sys.path`:

    torchrun --nproc-per-node 2 tests/checkpoint/write_with_deepspeed.py
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

DATA = Path(__file__).parent / "data"
# The scale grows at the last step, since DeepSpeed unscales that step's gradients by the new one.
_FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 6}}
_BF16 = {"bf16": {"enabled": True}}
CASES = {
    "stage1": {"zero_optimization": {"stage": 1, "parameter_alignment": True}},
    "stage2_fp16": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}, **_FP16},
    "stage3": {"zero_optimization": {"stage": 3, "sub_group_size": 10}},
    "stage3_bf16": {"zero_optimization": {"stage": 3}, **_BF16},
}
SAVED_AFTER, STEPS = 3, 7


class Small(nn.Module):
    """Odd sizes, so that DeepSpeed pads; tied and frozen weights; a buffer."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 5)
        self.frozen = nn.Linear(5, 7).requires_grad_(False)
        self.third = nn.Linear(7, 5)
        self.last = nn.Linear(5, 5)
        self.last.weight = self.first.weight
        self.register_buffer("shift", torch.randn(5))

    def forward(self, x):
        x = self.frozen(self.first(x + self.shift.to(x.dtype)).tanh())
        return self.last(self.third(x.tanh()).tanh())


def start(initialize, case, seed=0):
    torch.manual_seed(seed)
    model = Small()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim == 2]},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0},
    ]
    schedule = {"total_num_steps": 12, "warmup_num_steps": 2, "warmup_max_lr": 0.05}
    config = {
        "train_batch_size": 12,
        "gradient_clipping": 0.5,
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
        **CASES[case],
    }
    optimizer = torch.optim.AdamW(groups, lr=0.05, eps=1e-3, weight_decay=0.1)
    return initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, stop):
    """The losses of the global batches, up to step `stop`."""
    losses, size = [], dist.get_world_size()
    for step in range(engine.global_steps, stop):
        x = torch.linspace(step, 40 + step, 60, device=engine.device).sin().view(12, 5)
        x = x.chunk(size)[dist.get_rank()]
        output = engine(x.to(engine.module.first.bias.dtype))
        loss = (output.float() - x.flip(1)).square().mean()
        engine.backward(loss)
        engine.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / size)
    return losses


def main():
    import deepspeed

    # DeepSpeed refuses fp16 on most CPUs, although it runs there.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
    for case in CASES:
        engine, folder = start(deepspeed.initialize, case), DATA / f"deepspeed_{case}"
        train(engine, SAVED_AFTER)
        engine.save_checkpoint(folder, client_state={"epoch": 4, "seen": torch.arange(3)})
        losses = train(engine, STEPS)
        if dist.get_rank() == 0:
            sequel = {"losses": losses, "loss_scale": engine.optimizer.loss_scale}
            (folder / "sequel.json").write_text(json.dumps(sequel) + "\n")
            for script in folder.glob("*.py"):  # DeepSpeed copies its converters there.
                script.unlink()
        engine.destroy()


if __name__ == "__main__":
    main()
