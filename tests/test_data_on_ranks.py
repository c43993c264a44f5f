"""The loader on real ranks: streams that split themselves, and ranks that use it differently."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

import zerocore
from tests.parity import config_for, sgd
from zerocore.errors import UsageError


class Numbers(IterableDataset):
    """Part `part` of `parts`, of the numbers below `size`."""

    def __init__(self, size, part=0, parts=1):
        self.numbers = range(part, size, parts)

    def __iter__(self):
        return ({"id": torch.tensor(number), "tags": {"a", "b"}} for number in self.numbers)


class Augmented(Numbers):
    def __iter__(self):
        order = random.sample(self.numbers, len(self.numbers))
        return ({"id": torch.tensor(number), "noise": torch.randn(2)} for number in order)


@contextlib.contextmanager
def started(dataset, **options):
    model = nn.Linear(1, 1)
    engine, _, loader, _ = zerocore.initialize(
        model=model,
        optimizer=sgd(model.parameters()),
        training_data=dataset,
        collate_fn=lambda samples: [int(sample["id"]) for sample in samples],
        config=config_for(
            3, train_micro_batch_size_per_gpu=2, same_host_transport=False, **options
        ),
    )
    yield engine, loader
    engine.destroy()


def train(engine, batches):
    seen = []
    for numbers in batches:
        inputs = torch.tensor(numbers, dtype=torch.float32, device=engine.device)[:, None]
        engine.backward(engine(inputs).mean())
        engine.step()
        seen.append(numbers)
    return seen


DATASETS = {
    "whole": lambda rank: Numbers(24),
    "whole and random": lambda rank: Augmented(24),
    "split": lambda rank: Numbers(24, rank, 4),
    "split and random": lambda rank: Augmented(24, rank, 4),
    "split by host": lambda rank: Numbers(24, rank // 2, 2),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_each_epoch_has_each_sample_once(ranks, kind):
    def run():
        random.seed(dist.get_rank())
        torch.manual_seed(dist.get_rank())
        with started(DATASETS[kind](dist.get_rank())) as (engine, loader):
            return [train(engine, loader) for _ in range(2)]

    for epoch in zip(*ranks(4).run(run), strict=True):
        assert sorted(number for own in epoch for batch in own for number in batch) == [*range(24)]


@pytest.mark.parametrize(
    ("drop_last", "once", "expected"),
    [
        (False, False, [[[0, 1], [2, 3], [4, 5], [6]], [[0, 3], [6, 0], [3, 6], [0]]]),
        (False, True, [[[0, 1], [2, 3], [4, 5], [6]], [[0, 3], [6, 0], [3, 6], [0]]]),
        (True, False, [[[0, 1]], [[0, 3]]]),
    ],
)
def test_streams_of_different_lengths_end_together(ranks, drop_last, once, expected):
    def run():
        dataset = Numbers(7, 0, 1 + 2 * dist.get_rank())  # Their first samples are the same.
        with started(iter(dataset) if once else dataset, dataloader_drop_last=drop_last) as job:
            return train(*job)

    assert ranks(2).run(run) == expected


def test_a_split_stream_resumes(ranks, tmp_path):
    def check():
        dataset = Numbers(22, dist.get_rank(), 3)
        with started(dataset) as (engine, loader):
            batches = iter(loader)
            train(engine, itertools.islice(batches, 2))
            engine.save_checkpoint(tmp_path)
            expected = train(engine, batches)
        with started(dataset) as (engine, loader):
            engine.load_checkpoint(tmp_path)
            assert train(engine, loader) == expected and len(expected) == 2

    ranks(3).run(check)


def test_another_thread_may_fetch_the_batches(ranks):
    def prefetched(loader):
        with ThreadPoolExecutor(1) as pool:
            batches = iter(loader)
            coming = pool.submit(next, batches, None)
            while (batch := coming.result()) is not None:
                coming = pool.submit(next, batches, None)
                yield batch

    def run():
        with started(Numbers(40, dist.get_rank(), 2)) as (engine, loader):
            return [*itertools.chain(*train(engine, prefetched(loader)))]

    assert ranks(2).run(run) == [[*range(0, 40, 2)], [*range(1, 40, 2)]]


def test_a_rank_without_samples_is_named(ranks):
    def check():
        refusal = pytest.raises(UsageError, match="gives rank 1 no samples")
        with started(Numbers(1, dist.get_rank(), 2)) as (_, loader), refusal:
            next(iter(loader))

    ranks(2).run(check)


def test_one_rank_may_look_at_a_batch(ranks):
    def run():
        with started(list(Numbers(12))) as (engine, loader):
            if dist.get_rank() == 0:
                next(iter(loader))
            cut_short = train(engine, itertools.islice(loader, 1))
            if dist.get_rank() == 1:
                next(iter(loader))
            epoch = train(engine, loader)
        assert cut_short != epoch[:1]
        return [*itertools.chain(*epoch)]

    assert sorted(itertools.chain(*ranks(2).run(run))) == [*range(12)]
