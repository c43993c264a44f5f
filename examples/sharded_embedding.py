"""An embedding table split over the ranks, checked against the same model in one process.

    zerocore --num_gpus 2 examples/sharded_embedding.py

Each rank holds some rows. It looks them up for every rank's ids, and a sum over ranks brings each
rank the vectors for its own batch. `mark_local` tells the engine not to share those rows.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zerocore

ROWS, WIDTH, BATCH, STEPS = 101, 16, 32, 20
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor) -> torch.Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return SumOverRanks.apply(gradient)


class ShardedEmbedding(nn.Module):
    """Rank r holds rows r, r + ranks, r + 2 * ranks, and so on."""

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.rows = nn.Parameter(table[self.rank :: self.ranks].detach().clone())

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        everyone = ids.new_empty(self.ranks, *ids.shape)
        dist.all_gather(list(everyone), ids)
        is_mine = everyone % self.ranks == self.rank
        found = self.rows[torch.where(is_mine, everyone // self.ranks, 0)] * is_mine[..., None]
        return SumOverRanks.apply(found)[self.rank]


def loss_of(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(ids), ids % 4)


def main() -> None:
    zerocore.init_distributed()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = zerocore.get_accelerator().device()
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Embedding(ROWS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4)).to(device)
    model = copy.deepcopy(whole)
    model[0] = zerocore.mark_local(ShardedEmbedding(whole[0].weight))

    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = zerocore.initialize(model=model, optimizer=optimizer, config=CONFIG)
    plain_optimizer = torch.optim.SGD(whole.parameters(), lr=1.0)
    for ids in torch.randint(ROWS, (STEPS, ranks, BATCH)).to(device):
        engine.backward(loss_of(engine, ids[rank]))
        engine.step()

        loss_of(whole, ids.flatten()).backward()
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        torch.testing.assert_close(engine.get_global_grad_norm(), norm)

    torch.testing.assert_close(model[0].rows, whole[0].weight[rank::ranks])
    print(f"rank {rank}: {len(model[0].rows)} rows match the one-process model after {STEPS} steps")
    engine.destroy()


if __name__ == "__main__":
    main()
