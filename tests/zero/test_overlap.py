"""The all-gather of updated parameters runs beside the next forward, and no script can tell."""

import contextlib
import copy
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter

import zerocore
from tests.parity import (
    Net,
    adamw,
    batch,
    check_parity,
    config_for,
    engine_for,
    gpu_collectives,
    plain_loss,
    seeded,
    subgroup,
    train_engine,
    train_reference,
)
from tests.ranks import FORK_SERVER
from zerocore.comm import collectives

STEPS = 2  # The first shows that the blocks are called from Python.


def over_gloo(stage=2, **zero):
    return config_for(stage, zero=zero, same_host_transport=False)


@contextlib.contextmanager
def slowest_link():
    """An all-gather's bytes land only when it is waited for. Yields those that have not."""
    real, in_flight = collectives.all_gather_single, []

    class Late:
        def __init__(self, output, shard, **options):
            self.output, self.landing = output, torch.empty_like(output)
            self.work = real(self.landing, shard.clone(), **options)
            in_flight.append(self)

        def wait(self):
            self.work.wait()
            self.output.copy_(self.landing)
            in_flight.remove(self)

    with gpu_collectives(), mock.patch.object(collectives, "all_gather_single", Late):
        yield in_flight


def trained_reference(steps=STEPS, after_step=None):
    model = seeded(Net)
    follow = after_step and (lambda: after_step(model))
    train_reference(model, plain_loss, adamw(model.parameters()), steps, after_step=follow)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("stage", "overlap_comm"), [(1, True), (2, True), (2, False)])
def test_each_block_waits_only_for_its_own(ranks, stage, overlap_comm):
    def check():
        with slowest_link() as in_flight:
            check_parity(Net, over_gloo(stage, overlap_comm=overlap_comm), steps=4)
            with engine_for(seeded(Net), over_gloo(stage, overlap_comm=overlap_comm)) as engine:
                train_engine(engine, plain_loss, STEPS)
                engine.module.zero_grad()  # What Trainer does between steps must not wait.
                assert sum(p.numel() for p in engine.parameters() if p.requires_grad)
                counts = []
                for block in engine.module.blocks:
                    block.register_forward_hook(lambda *_: counts.append(len(in_flight)))
                engine(batch(0, 0))
                assert torch.tensor is torch._C._VariableFunctions.tensor
                assert {type(parameter) for parameter in engine.parameters()} == {nn.Parameter}
        assert counts[0] > counts[1] > counts[2] == 0 if overlap_comm else counts == [0, 0, 0]

    ranks(2).run(check)


def saved_and_loaded(model):
    torch.save(model.blocks[2].up.weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def all_gathered_alone(parameter):
    output = torch.empty(3, 8)
    with torch.no_grad():
        dist.all_gather([output], parameter, group=subgroup([[0], [1]]))
    return output


class Listed(list):
    pass


def read_in_a_fork(model):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, str(model.head.weight.tolist()[0][0]).encode())
        os._exit(0)
    os.waitpid(child, 0)
    return float(os.read(reader, 100))


def in_a_device_block(model):
    with torch.device("meta"):
        assert torch.tensor([1.0]).is_meta
    return torch.asarray(model.head.weight, copy=True, requires_grad=False)


READS = {
    "state_dict": nn.Module.state_dict,
    "data": lambda model: model.head.weight.data.clone(),
    "a list of them": lambda model: torch._foreach_norm(list(model.parameters())),
    "a keyword": lambda model: torch.mul(torch.ones(()), other=model.head.weight),
    "deepcopy": lambda model: copy.deepcopy(model)(batch(0, 0)),
    "torch.save": saved_and_loaded,
    "repr": lambda model: float(repr(model.head.bias).partition("[")[2][:5]),
    "the head alone": lambda model: model.head(batch(0, 0)),
    "the blocks backwards": lambda model: nn.Sequential(*model.blocks[::-1])(batch(0, 0)),
    "a collective": lambda model: all_gathered_alone(model.head.weight),
    "a new parameter": lambda model: nn.Parameter(model.head.weight) + 0,
    "its type": lambda model: type(model.head.weight)(torch.ones(1)) + model.head.weight,
    "a list subclass": lambda model: torch.cat(Listed([model.head.weight])),
    "a fork": read_in_a_fork,
    "torch.tensor": lambda model: torch.tensor(model.head.weight),
    "torch.as_tensor": lambda model: torch.as_tensor(data=model.head.bias, dtype=torch.float64),
    "a device block": in_a_device_block,
}


@pytest.mark.parametrize("name", READS)
def test_a_read_on_one_rank_gets_the_new_weights(ranks, name):
    def check():
        expected = READS[name](trained_reference())
        with slowest_link() as in_flight, engine_for(seeded(Net), over_gloo(), adamw) as engine:
            train_engine(engine, plain_loss, STEPS)
            assert in_flight
            if dist.get_rank() == 1:
                assert_close(READS[name](engine.module), expected)

    ranks(2).run(check)


def test_a_kept_state_dict_follows(ranks):
    def check():
        with slowest_link(), engine_for(seeded(Net), over_gloo(), adamw) as engine:
            kept = engine.module.blocks[1].state_dict()
            train_engine(engine, plain_loss, STEPS)
            assert_close(kept, trained_reference().blocks[1].state_dict())

    ranks(2).run(check)


def test_it_begins_though_a_save_follows_the_first_step(ranks, tmp_path):
    def check():
        with slowest_link() as in_flight, engine_for(seeded(Net), over_gloo(), adamw) as engine:
            train_engine(engine, plain_loss, 1)
            engine.save_checkpoint(tmp_path)
            train_engine(engine, plain_loss, STEPS)
            assert in_flight

    ranks(2).run(check)


def test_engines_that_share_frozen_blocks_leave_nothing_on_them(ranks):
    def check():
        first, second = seeded(Net), seeded(Net)
        second.blocks[0] = first.blocks[0].requires_grad_(False)
        config = over_gloo()
        with slowest_link(), engine_for(first, config) as a, engine_for(second, config) as b:
            for _ in range(3):
                for engine in (a, b):
                    engine.backward(plain_loss(engine, 0, 0))
                a.step()
                b.step()
                first.state_dict()
        assert first.blocks[0]._compiled_call_impl is None

    ranks(2).run(check)


def test_edits_after_each_step_survive(ranks, tmp_path):
    def edit(model):
        model.blocks[1].up.weight.data.mul_(0.5)
        model.head.weight.data = model.head.weight.data.clamp(-0.1, 0.1)

    def check():
        with slowest_link(), engine_for(seeded(Net), over_gloo(), adamw) as engine:
            for step in range(3):
                train_engine(engine, plain_loss, 1, first_step=step)
                edit(engine.module)
            engine.save_checkpoint(tmp_path)
            train_engine(engine, plain_loss, 1)
            engine.load_checkpoint(tmp_path)
            assert_close(engine.module.state_dict(), trained_reference(3, edit).state_dict())

    ranks(2).run(check)


@pytest.mark.parametrize("what", ["blocks", "model", "evaluation"])
def test_compiled_code_gets_the_new_weights_and_keeps_its_graphs(ranks, what):
    def check():
        torch.compiler.reset()
        model, counter = seeded(Net), CompileCounter()
        evaluate = torch.compile(model, backend=counter, fullgraph=True)
        with slowest_link() as in_flight, engine_for(model, over_gloo(), adamw) as engine:
            if what == "blocks":
                engine.compile(counter, {"fullgraph": True})
            elif what == "model":
                model.compile(backend=counter, fullgraph=True)
            for step in range(5):
                train_engine(engine, plain_loss, 1, first_step=step)
                if what == "evaluation" and step > 1:
                    assert_close(evaluate(batch(0, 0)), trained_reference(step + 1)(batch(0, 0)))
            assert bool(in_flight) == (what == "blocks")
            assert counter.frame_count == 1
            assert_close(model.state_dict(), trained_reference(5).state_dict())

    ranks(2).run(check)


def train_and_leave(rank, rendezvous, results):
    zerocore.init_distributed(init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    model = seeded(lambda: nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(8))))
    engine, *_ = zerocore.initialize(
        model=model, optimizer=adamw(model.parameters()), config=over_gloo()
    )
    train_engine(engine, lambda model, *_: model(batch(0, 0, 1, 1024)).square().sum(), STEPS)
    assert type(model[7].weight) is not nn.Parameter
    dist.destroy_process_group()
    if rank == 0:
        results.put(model[7].weight.isfinite().all().item())


def test_a_rank_may_end_while_its_shards_are_on_their_way(tmp_path):
    results = FORK_SERVER.SimpleQueue()
    arguments = [(rank, tmp_path / "rendezvous", results) for rank in range(2)]
    processes = [FORK_SERVER.Process(target=train_and_leave, args=each) for each in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]
    assert results.get()
