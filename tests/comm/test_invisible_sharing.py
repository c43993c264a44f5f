"""A job has the same results with shared memory as without."""

import contextlib
import os
import pickle
import time
import traceback

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.parity import (
    TRANSPORTS,
    Net,
    assert_same_weights,
    batch,
    config_for,
    engine_for,
    plain_loss,
    seeded,
    sgd,
    train_engine,
    train_reference,
)
from zerocore.errors import UsageError
from zerocore.zero import GatheredParameters


@contextlib.contextmanager
def forked(function):
    """Forks now. Yields a call that has the child run `function`, and returns the result."""
    (start, starter), (reader, writer) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            os.read(start, 1)
            os.write(writer, pickle.dumps(function()))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writer)

    def run():
        os.write(starter, b".")
        with open(reader, "rb") as file:
            return pickle.load(file)

    try:
        yield run
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)
        os.close(start), os.close(starter)


def trained(steps):
    model = seeded(Net)
    train_reference(model, plain_loss, sgd(model.parameters()), steps)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stage", [0, 2])
def test_a_forked_child_has_its_own_copy_of_the_weights(ranks, stage):
    def read_then_load(model):
        seen = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict(Net().state_dict())
        return seen

    def check():
        with engine_for(model := seeded(Net), config_for(stage)) as engine:
            assert engine.train_state.model.shares_memory
            train_engine(engine, plain_loss, 1)
            with contextlib.ExitStack() as stack:
                children = [
                    stack.enter_context(forked(lambda: read_then_load(model))) for _ in "ab"
                ]
                bias = model.head.bias.detach().clone()
                model.head.bias.detach().numpy()[:] = 7
                after_edit = stack.enter_context(forked(lambda: read_then_load(model)))
                model.head.bias.data.copy_(bias)
                train_engine(engine, plain_loss, 1, first_step=1)
                for child in children:
                    assert_close(child(), trained(1).state_dict())
                assert after_edit()["head.bias"].tolist() == [7] * 3
            assert_same_weights(model, trained(2))

    ranks(2).run(check)


def test_a_loaders_workers_share_one_copy_from_when_they_began(ranks):
    class Outputs(torch.utils.data.Dataset):
        def __init__(self, model):
            self.model = model

        def __len__(self):
            return 6

        def __getitem__(self, index):
            maps = psutil.Process().memory_maps(grouped=False)
            return self.model(batch(0, 0)).detach(), private_file(maps)

    def private_file(maps):
        (mapping,) = (m for m in maps if "memfd:zerocore" in m.path and m.perms == "rw-p")
        with open("/proc/self/maps") as lines:
            return next(int(line.split()[4]) for line in lines if line.startswith(mapping.addr))

    def check():
        with engine_for(model := seeded(Net), config_for(1)) as engine:
            options = {"num_workers": 2, "prefetch_factor": 1, "multiprocessing_context": "fork"}
            files = set()
            for output, file in torch.utils.data.DataLoader(Outputs(model), None, **options):
                train_engine(engine, plain_loss, 1)
                assert_close(output, seeded(Net)(batch(0, 0)))
                files.add(file)
            assert len(files) == 1

    ranks(2).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_a_forked_child_cannot_reach_stage_3_weights(ranks, same_host):
    def use(model):
        model.head.weight.ds_tensor.zero_()
        for call in (lambda: model.load_state_dict(Net().state_dict()), lambda: model(batch(0, 0))):
            with pytest.raises(UsageError, match="A forked process"):
                call()
        return True

    def check():
        with engine_for(model := seeded(Net), config_for(3, same_host_transport=same_host)) as e:
            with forked(lambda: use(model)) as child:
                assert child()
            train_engine(e, plain_loss, 2)
            assert_same_weights(model, trained(2))

    ranks(2).run(check)


def test_a_bucket_that_is_unsharded_at_the_fork_stays_as_it_was(ranks):
    def edit(layer, _):
        layer.weight.data[0, 0] = 0

    def check():
        model = seeded(lambda: torch.nn.Linear(2048, 2, bias=False))
        model.register_forward_pre_hook(edit)
        with engine_for(model, config_for(3, zero={"reduce_bucket_size": 10**6})) as engine:
            engine.backward(engine(torch.ones(2048)).sum())
            before = model.weight.tolist()
            with forked(model.weight.tolist) as child:
                engine.step()
                assert child() == before

    ranks(2).run(check)


def dawdle(on_rank):
    """It only makes a race likely to be lost. No result may depend on it."""
    if dist.get_rank() == on_rank:
        time.sleep(0.05)


@pytest.mark.parametrize("holds_shards", [False, True])
def test_a_pass_sees_the_peers_writes_before_it_and_none_after(ranks, holds_shards):
    def check():
        model, reference = (seeded(lambda: torch.nn.Linear(2048, 3, bias=False)) for _ in "ab")
        model.register_forward_pre_hook(lambda *_: dawdle(0))
        x, settings = batch(0, 0, 2048), config_for(3, zero={"reduce_bucket_size": 10**6})
        with engine_for(model, settings, None) as engine, torch.no_grad():
            held, outputs, expected = model.weight.ds_tensor if holds_shards else None, [], []
            for index in range(4):
                dawdle(2 if index % 2 else None)
                (held if holds_shards else model.weight.ds_tensor).lerp_(torch.ones(()), 0.1)
                reference.weight.lerp_(torch.ones(()), 0.1)
                if index < 3:
                    outputs.append(engine(x))
                else:
                    with GatheredParameters(model.weight):
                        outputs.append(model.weight @ x)
                expected.append(reference(x))
            assert_close(outputs, expected)

    ranks(3).run(check)


def test_a_rank_that_alone_takes_a_shard_waits_for_no_round(ranks):
    def check():
        with engine_for(model := seeded(Net), config_for(3)) as engine:
            for step in range(2):
                if dist.get_rank() == 0:
                    model.head.weight.ds_tensor.sum()
                    if step:  # Its peer is in the next backward by now.
                        engine(batch(0, 0))
                loss = plain_loss(engine, dist.get_rank(), step)
                if not step:
                    dist.all_reduce(loss.detach().clone())
                engine.backward(loss)
                engine.step()
            assert_same_weights(model, trained(2))

    ranks(2).run(check)
