"""What a script may do to its model and optimizer after `initialize`."""

from torch import nn

from tests.parity import (
    OFFLOADS,
    Block,
    Net,
)

BF16 = {"bf16": {"enabled": True}}
ZENFLOW = OFFLOADS[1][1] | {
    "zenflow": {"topk_ratio": 0.25, "update_interval": 2, "overlap_step": True}
}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.adapter = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 13))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def partly_frozen():
    model = Net()
    model.blocks[1].requires_grad_(False)
    model.stem.requires_grad_(False)
    return model


def without_stem(make_optimizer):
    return lambda parameters: make_optimizer(list(parameters)[2:])


def unfreeze(model, optimizer):
    model.blocks.requires_grad_(True)


def freeze(model, optimizer):
    model.head.requires_grad_(not model.head.weight.requires_grad)


def add_group(model, optimizer):
    if not model.stem.weight.requires_grad:
        optimizer.add_param_group({"params": model.stem.requires_grad_().parameters(), "lr": 0.02})


def add_block(model, optimizer):
    model.blocks.insert(1, Block())
    optimizer.add_param_group({"params": model.blocks[1].parameters(), "weight_decay": 0})


def add_frozen_block(model, optimizer):
    model.blocks.append(Block().requires_grad_(False))
    optimizer.add_param_group({"params": model.blocks[-1].parameters()})


def remove_block(model, optimizer):
    if len(model.blocks) > 1:
        del model.blocks[0]


def toggle_adapter(model, optimizer):
    block = model.blocks[-1]
    if isinstance(block.up, Adapted):
        block.up = block.up.base
    else:
        block.up = Adapted(block.up)
        optimizer.param_groups[0]["params"] += block.up.adapter.parameters()


def regroup(model, optimizer):
    groups = optimizer.param_groups
    optimizer.add_param_group({"params": [groups[0]["params"].pop(0)], "lr": 0.002})


def drop_group(model, optimizer):
    own = getattr(optimizer, "optimizer", optimizer)
    if len(own.param_groups) > 1:
        for parameter in own.param_groups[-1]["params"]:
            parameter.requires_grad_(False)
        own.param_groups = own.param_groups[:-1]


def swap_blocks(model, optimizer):
    model.blocks[0], model.blocks[-1] = model.blocks[-1], model.blocks[0]


CHANGES = [
    *(unfreeze, freeze, add_group, add_block, add_frozen_block),
    *(remove_block, toggle_adapter, regroup, swap_blocks),
]
