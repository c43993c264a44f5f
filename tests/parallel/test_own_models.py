"""Parallelism and tiling that a script writes into a model of its own."""

import functools
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import zerocore
from tests.parity import (
    Net,
    adamw,
    batch,
    check_parity,
    config_for,
    engine_for,
    plain_loss,
    seeded,
)
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint as read_weights
from zerocore.errors import ConfigError, UsageError

close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


def split_by_hand(model, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, parallel

    device = zerocore.get_accelerator().device().type
    mesh = init_device_mesh(device, (4 // size, size), mesh_dim_names=("dp", "tp"))["tp"]
    plan = {
        "stem": parallel.ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.up": parallel.ColwiseParallel(use_local_output=False),  # 13 is cut unevenly.
        "blocks.*.down": parallel.RowwiseParallel(),
    }
    return parallel.parallelize_module(model, mesh, plan)


def one_step(model, optimizer, step, replicas):
    (sum(plain_loss(model, replica, step) for replica in range(replicas)) / replicas).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def test_a_model_that_the_script_has_split_trains_and_reshards(ranks, tmp_path):
    def check():
        reference = seeded(Net)
        optimizer = adamw(reference.parameters())
        for step, (stage, size) in enumerate([(3, 2), (1, 4), (2, 1), (0, 2)]):
            model = split_by_hand(seeded(Net), size) if size > 1 else seeded(Net)
            with engine_for(model, config_for(stage), adamw) as engine:
                if step:
                    engine.load_checkpoint(tmp_path)
                engine.backward(plain_loss(engine, dist.get_rank() // size, step))
                engine.step()
                norm = one_step(reference, optimizer, step, 4 // size)
                close(engine.get_global_grad_norm(), norm)
                engine.save_checkpoint(tmp_path)
        return {name: value.cpu() for name, value in reference.state_dict().items()}

    expected = ranks(4).run(check)[0]
    close(read_weights(tmp_path), expected)


def test_a_checkpoint_of_format_version_2_loads(ranks, tmp_path):
    """It has one step of `Net`, split by hand among two of four ranks."""
    saved = shutil.copytree(Path(__file__).parents[1] / "checkpoint/data/version2", tmp_path / "v2")
    assert '"version":2' in (saved / "global_step1/manifest.json").read_text()

    def check():
        reference = Net()
        reference.load_state_dict(torch.load(saved / "before.pt"))
        optimizer = adamw(reference.parameters())
        with engine_for(Net(), config_for(3), adamw) as engine:
            engine.load_checkpoint(saved)
            engine.backward(plain_loss(engine, dist.get_rank(), 1))
            engine.step()
            for step in range(2):
                one_step(reference, optimizer, step, replicas=2)
            close(dict(engine.stream_weights()), dict(reference.state_dict()))

    ranks(2).run(check)


def attention(query, key, value, batch_dim):
    tensors = (each.movedim(batch_dim, 0).transpose(1, 2) for each in (query, key, value))
    output = functional.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)
    return output.transpose(1, 2).flatten(2).movedim(0, batch_dim)


class Attending(nn.Module):
    def __init__(self, batch_dim):
        super().__init__()
        self.batch_dim, self.into, self.out = batch_dim, nn.Linear(5, 12), nn.Linear(8, 5)
        self.attend = lambda q, k, v, dim, _, *args: attention(q, k, v, *args)

    def forward(self, x):
        heads = self.into(x).movedim(0, self.batch_dim).unflatten(-1, (6, 2)).split([4, 1, 1], 2)
        return self.out(self.attend(*heads, self.batch_dim, None, self.batch_dim)).square().sum()


@pytest.mark.parametrize(
    ("batch_dim", "arguments", "keys"),
    [(0, {"mesh_param": (2, 2)}, {}), (1, {}, {"sequence_parallel_size": 2})],
)
def test_distributed_attention(ranks, batch_dim, arguments, keys):
    def check():
        reference, model = (seeded(lambda: Attending(batch_dim)) for _ in range(2))
        (sum(reference(batch(replica, 0, 3, 6, 5)) for replica in range(2)) / 2).backward()
        with engine_for(model, config_for(3, **keys), **arguments) as engine:
            group = engine.mpu.get_sequence_parallel_group()
            model.attend = zerocore.DistributedAttention(attention, group, validate_shards=True)
            tokens = batch(engine.mpu.get_data_parallel_rank(), 0, 3, 6, 5)
            engine.backward(engine(tokens.chunk(2, 1)[group.rank()]))
            close(model.into.weight.grad.clone(), reference.into.weight.grad)
            assert engine.train_batch_size() == 2 * 4
        with pytest.raises(ConfigError, match="whose product is 4"):
            engine_for(Net(), config_for(1), mesh_param=(3, 2)).__enter__()

    ranks(4).run(check)


def test_the_loader_adapter_plays_every_ranks_batches(ranks):
    def parts():
        rank = dist.get_rank()
        rows = [torch.arange(5 + rank)[None] + 10 * n + 100 * rank for n in range(2 - rank)]
        batches = [{"input_ids": row, "labels": row, "source": rank} for row in rows]
        adapter = zerocore.UlyssesSPDataLoaderAdapter(batches, rank, dist.group.WORLD, 2, None)
        epochs = [list(adapter) for _ in range(2)]
        assert len(epochs[0]) == len(epochs[1]) == 3
        with pytest.raises(UsageError, match="dicts, with input_ids"):
            next(zerocore.UlyssesSPDataLoaderAdapter([rows[0]], rank, dist.group.WORLD, 2, None))
        return epochs[1]

    first, second = ranks(2).run(parts)
    assert [each["source"] for each in first] == [0, 1, 0]
    keys = ("input_ids", "position_ids", "shift_labels")
    joined = [torch.cat([first[0][key], second[0][key]], 1)[0].tolist() for key in keys]
    assert joined == [[0, 1, 2, 3, 4, 4], [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, -100, -100]]
    assert "labels" not in first[0]


def test_the_loader_adapter_ends_its_epochs_where_trainer_and_accelerate_expect(ranks):
    def check():
        class Loader(list):
            def __iter__(self):  # As accelerate's.
                for index in range(len(self)):
                    self.end_of_dataloader = index == len(self) - 1
                    yield self[index]

        loader = Loader({"input_ids": torch.full((1, 2), n)} for n in range(2))
        adapter = zerocore.UlyssesSPDataLoaderAdapter(loader, dist.get_rank(), dist.group.WORLD, 2)
        for _ in range(3):
            batches = islice(adapter, len(adapter))  # Trainer asks for no more.
            seen = [(each["input_ids"].item(), loader.end_of_dataloader) for each in batches]
            assert seen == [(0, False), (0, False), (1, False), (1, True)]

    ranks(2).run(check)


class Tiled(Net):
    """Under an engine it tiles each layer in another way."""

    def forward(self, x, tiles):
        target, (first, second, _) = x[..., :3], self.blocks

        def squared_error(net, hidden, target):
            return (net.head(hidden) - target).square().sum()

        if not tiles:
            return squared_error(self, second(first(self.stem(x))), target) / 7
        x = zerocore.TiledMLP.apply(lambda m, tile: m(tile), first, self.stem(x), 3, None)
        x = zerocore.sequence_tiled_compute(
            second, 5, 2, {"x": x}, {}, "x", list(second.parameters()), output_reduction=None
        )
        arguments = self, x, target, None, 4, [self.head.weight], "sum"
        return zerocore.TiledFusedLogitsLoss.apply(squared_error, *arguments) / 7


@pytest.mark.parametrize("stage", [1, 3])
def test_tiled_gradients_follow_a_later_scaling_of_the_loss(ranks, stage):
    def loss_of(model, rank, index):
        return model(batch(rank, index, 2, 5, 8), tiles=isinstance(model, zerocore.Engine))

    config = config_for(stage, gas=2, same_host_transport=False)
    ranks(2).run(check_parity, Tiled, config, loss_of)
