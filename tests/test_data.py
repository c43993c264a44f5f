import itertools
import json
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data as torch_data

from zerocore.data import DataLoader, RepeatingLoader
from zerocore.errors import UsageError


class Numbers:
    """Sample i is i. Remembers what was read."""

    def __init__(self, size):
        self.size, self.read = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return index


class Stream(torch_data.IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        worker = torch_data.get_worker_info()
        return iter(range(worker.id, self.size, worker.num_workers) if worker else range(self.size))


class Noisy(Numbers):
    def __getitem__(self, index):
        return index + random.random() + torch.rand(()).item()


def ranks(dataset, batch_size, world_size, **options):
    return [
        DataLoader(dataset, batch_size, rank=r, world_size=world_size, collate_fn=list, **options)
        for r in range(world_size)
    ]


def take(loader, batches):
    return list(itertools.islice(loader, batches))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "world_size"), [(12, 2), (13, 3), (7, 1), (17, 4)])
def test_epochs_equal_torchs_distributed_loader(size, world_size, drop_last):
    dataset = range(size)
    for rank, loader in enumerate(ranks(dataset, 2, world_size, seed=5, drop_last=drop_last)):
        sampler = torch_data.DistributedSampler(dataset, world_size, rank, True, 5, drop_last)
        expected = torch_data.DataLoader(
            dataset, 2, sampler=sampler, collate_fn=list, drop_last=drop_last
        )
        for epoch in range(3):
            sampler.set_epoch(epoch)
            assert list(loader) == list(expected)
        assert len(loader) == len(expected)


def test_fewer_samples_than_ranks():
    loaders = ranks(range(2), 4, 5, shuffle=False)
    assert [list(loader) for loader in loaders] == [[[0]], [[1]], [[0]], [[1]], [[0]]]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from([Numbers, Stream]),
    size=st.integers(9, 30),
    batch_size=st.integers(1, 3),
    world_size=st.integers(1, 3),
    drop_last=st.booleans(),
    stop=st.integers(0, 20),
)
def test_resuming_anywhere_equals_not_stopping(kind, size, batch_size, world_size, drop_last, stop):
    unbroken = ranks(kind(size), batch_size, world_size, drop_last=drop_last, seed=1)
    streams = [RepeatingLoader(loader) for loader in unbroken]
    shapes = {tuple(map(len, take(stream, stop))) for stream in streams}
    assert len(shapes) == 1
    state = saved(unbroken[0])
    assert all(saved(loader) == state for loader in unbroken)
    resumed = ranks(kind(size), batch_size, world_size, drop_last=drop_last, seed=2)
    for loader, stream in zip(resumed, streams, strict=True):
        loader.load_state_dict(state)
        assert take(RepeatingLoader(loader), 12) == take(stream, 12)


@pytest.mark.parametrize("kind", [Numbers, Stream])
def test_another_job_shape_gets_exactly_the_rest_of_the_epoch(kind):
    before = ranks(kind(30), 3, 2)
    used = [sample for loader in before for batch in take(loader, 2) for sample in batch]
    for loader in ranks(kind(30), 4, 3):
        loader.load_state_dict(saved(before[0]))
        used += itertools.chain.from_iterable(loader)
    assert sorted(used) == list(range(30))


@pytest.mark.parametrize("own_sampler", [False, True])
def test_resuming_does_not_read_skipped_samples(own_sampler):
    def make():
        dataset = Numbers(20)
        sampler = torch_data.DistributedSampler(dataset, 2, 1, seed=3) if own_sampler else None
        return DataLoader(dataset, 2, rank=1, world_size=2, sampler=sampler)

    unbroken, resumed = make(), make()
    first_epoch = torch.cat(list(unbroken)).tolist()
    second_pass = iter(unbroken)
    assert torch.cat(take(second_pass, 3)).tolist() != first_epoch[:6]
    resumed.load_state_dict(saved(unbroken))
    resumed.set_epoch(1)
    assert torch.cat(list(resumed)).tolist() == resumed.dataset.read
    assert resumed.dataset.read == torch.cat(list(second_pass)).tolist()


def test_loading_redirects_a_pass_that_is_under_way():
    [loader] = ranks(range(10), 2, 1)
    stream = RepeatingLoader(loader)
    next(stream)
    state = saved(loader)
    expected = take(stream, 7)
    loader.load_state_dict(state)
    assert take(stream, 7) == expected


def test_a_peek_does_not_shorten_the_next_pass():
    [loader] = ranks(range(10), 2, 1)
    next(iter(loader))
    assert sorted(itertools.chain.from_iterable(loader)) == list(range(10))


def test_a_position_in_another_dataset_is_dropped_with_a_warning(capsys):
    [old], [new] = ranks(range(10), 2, 1), ranks(range(14), 2, 1)
    take(old, 2)
    new.load_state_dict(saved(old))
    assert len(list(new)) == 7
    assert "saved for 10 samples" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [Numbers, Stream])
def test_the_global_generators_are_untouched(kind):
    before = torch.get_rng_state(), random.getstate()
    [loader] = ranks(kind(6), 2, 1)
    assert len(take(RepeatingLoader(loader), 7)) == 7
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


@pytest.mark.parametrize("dataset", [Noisy(8), Stream(8)])
def test_workers_resume_exactly_with_their_random_draws(dataset):
    unbroken, resumed = (ranks(dataset, 2, 1, num_workers=2)[0] for _ in range(2))
    batches = iter(unbroken)
    first = next(batches)
    resumed.load_state_dict(saved(unbroken))
    rest = list(batches)
    assert list(resumed) == rest
    assert len(set(itertools.chain(first, *rest))) == 8


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "0 samples give no batch"),
        (range(3), {"drop_last": True}, "3 samples give no batch of 2 on each of 2 ranks"),
        (Stream(4), {"sampler": [0]}, "no indices"),
        (torch_data.Dataset(), {}, "no `__len__`"),
        (torch_data.DataLoader([1]), {}, "itself a loader"),
        (7, {}, "no dataset"),
    ],
)
def test_datasets_that_cannot_be_loaded(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        ranks(dataset, 2, 2, **options)


def test_a_loader_that_cannot_repeat_raises():
    stream = RepeatingLoader(iter([1, 2]))
    assert take(stream, 2) == [1, 2]
    with pytest.raises(UsageError, match="only once"):
        next(stream)
