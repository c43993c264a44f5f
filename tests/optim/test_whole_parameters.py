"""Optimizers that are not element-wise, or not known to be, against one PyTorch process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import optim

import zerocore
from tests import parity
from tests.checkpoint import runs
from tests.optim import odd_optimizers as odd
from tests.parity import Net, check_parity, config_for, engine_for, plain_loss, seeded
from tests.ranks import logged
from zerocore.comm.gloo import GlooCollectives
from zerocore.errors import CheckpointError, UnsupportedError, ZerocoreError
from zerocore.optim import exchange
from zerocore.optim.lamb import Lamb
from zerocore.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state

OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
GLOO = {"same_host_transport": False}


@pytest.mark.parametrize(
    ("kind", "size", "config"),
    [
        (odd.SignMomentum, 3, config_for(3, **GLOO)),
        (odd.Factored, 2, config_for(0)),
        (odd.Factored, 3, config_for(1, gas=2, **GLOO)),
        (odd.ByPosition, 3, config_for(3)),
        (odd.Wrapper, 2, config_for(2)),
        (odd.Wrapper, 2, config_for(3, zero=OFFLOAD)),
        (optim.Adafactor, 4, config_for(3, zero={"zero_hpz_partition_size": 2})),
        (Lamb, 3, config_for(2, zero={"reduce_bucket_size": 10_000})),
        (odd.Normalized, 2, config_for(0)),
        (odd.LearntRate, 1, config_for(3)),
    ],
)
def test_pytorchs_result(ranks, kind, size, config):
    ranks(size).run(check_parity, Net, config, make_optimizer=kind)


def test_with_the_collectives_of_gpus(ranks):
    def check():
        with parity.gpu_collectives():
            check_parity(Net, config_for(3, **GLOO), make_optimizer=odd.Factored)

    ranks(3).run(check)


def test_with_more_ranks_than_parameters_and_unused_ones(ranks):
    def loss_of(model, rank, index):
        layers = getattr(model, "module", model)
        return layers[index % 2](parity.batch(rank, index)).square().mean()

    def make_model():
        return torch.nn.ModuleList(torch.nn.Linear(8, 20, bias=False) for _ in range(2))

    def declared(parameters):
        optimizer = odd.Factored(parameters)
        optimizer.couples_parameters = False  # So the two go to different ranks.
        return optimizer

    ranks(3).run(check_parity, make_model, config_for(2), loss_of, declared, steps=4)


def test_each_parameter_is_stepped_once_and_the_state_is_balanced(ranks):
    def stepped():
        with engine_for(Net(depth=8), config_for(3), odd.SignMomentum) as engine:
            parity.train_engine(engine, plain_loss, 1)
            named = engine.module.named_parameters()
            means = {name: engine.optimizer.state[p]["mean"] for name, p in named}
            return {name: mean.shape for name, mean in means.items() if mean.numel()}

    shares = ranks(4).run(stepped)
    expected = sorted((name, p.shape) for name, p in Net(depth=8).named_parameters())
    assert sorted(item for share in shares for item in share.items()) == expected
    sizes = [sum(shape.numel() for shape in share.values()) for share in shares]
    assert max(sizes) <= 1.02 * sum(sizes) / 4


@pytest.mark.parametrize("kind", [odd.Normalized, odd.NormalizedInPython, odd.LearntRate])
def test_coupling_is_refused_and_the_remedy_works(ranks, kind):
    def declared(parameters):
        optimizer = kind(parameters)
        optimizer.couples_parameters = True
        return optimizer

    def check():
        # With a rank for each of its parameters, balance alone would hide a sum within one step.
        model = Net() if kind is odd.LearntRate else torch.nn.Linear(8, 3)
        with engine_for(model, config_for(2), kind) as engine:
            before = parity.full_weights(model)
            with pytest.raises(UnsupportedError, match=f"{kind.__name__} couples parameters"):
                parity.train_engine(engine, plain_loss, 1)
            runs.assert_same(parity.full_weights(model), before)
        check_parity(Net, config_for(3, **GLOO), make_optimizer=declared)

    ranks(3).run(check)


def test_other_refusals(ranks, tmp_path):
    class Communicating(optim.SGD):
        def step(self, closure=None):
            for _, parameter in odd.with_gradients(self):
                torch.distributed.all_reduce(parameter.grad)

    class Hoarding(optim.SGD):
        def step(self, closure=None):
            self.last = [p.grad.clone() for _, p in odd.with_gradients(self)]

    def check():
        with engine_for(Net(), config_for(1), Communicating) as engine:
            engine.backward(plain_loss(engine, 0, 0))
            with pytest.raises(UnsupportedError, match="Communicating communicates"):
                engine.step()
        with engine_for(Net(), config_for(1), Hoarding) as engine:
            parity.train_engine(engine, plain_loss, 1)
            with pytest.raises(CheckpointError, match=r"Hoarding keeps .* in `last`"):
                engine.save_checkpoint(tmp_path)
        wrapper = odd.Wrapper((model := Net()).parameters())
        wrapper.param_groups[0]["params"].pop()
        with pytest.raises(UnsupportedError, match="its own param_groups lack"):
            zerocore.initialize(model=model, optimizer=wrapper, config=config_for(1))

    ranks(2).run(check)


@pytest.mark.parametrize("config", [config_for(0), config_for(2, **GLOO), config_for(3)])
def test_methods_that_use_the_state_outside_step(ranks, config):
    def check(settings):
        reference, model = seeded(Net), seeded(Net)
        expected, rank = odd.Averaging(reference.parameters()), dist.get_rank()
        with engine_for(model, settings, odd.Averaging) as engine:
            for _ in range(2):
                parity.train_reference(reference, plain_loss, expected, 2)
                parity.train_engine(engine, plain_loss, 2)
                if rank == 0:  # It has nothing to do, and so needs no peer.
                    engine.optimizer.train()
                with engine.optimizer.zeroed(), torch.no_grad():
                    assert plain_loss(engine, rank, 0) == 0
                for mode in (False, True):
                    expected.train(mode)
                    engine.optimizer.optimizer.train(mode)
                    with torch.no_grad():
                        losses = [plain_loss(each, rank, 9) for each in (engine, reference)]
                    torch.testing.assert_close(*losses)
                    parity.assert_same_weights(model, reference)
            engine.optimizer.train(False)
            with pytest.raises((RuntimeError, ZerocoreError), match=r"Call train\(\) first"):
                parity.train_engine(engine, plain_loss, 1)

    ranks(3).run(check, config)


@pytest.mark.parametrize(
    ("kind", "settings"), [(odd.Factored, runs.BF16), (odd.Wrapper, {})], ids=["bf16", "wrapper"]
)
def test_resuming_is_exact_and_other_jobs_load_the_state(ranks, tmp_path, kind, settings):
    def same_on_all_ranks(model, rank, index):
        return plain_loss(model, 0, index)

    def run(stage, load=False):
        config = config_for(stage, communication_data_type="fp32", **settings)
        with engine_for(seeded(Net), config, kind) as engine:
            if load:
                engine.load_checkpoint(tmp_path)
            else:
                parity.train_engine(engine, same_on_all_ranks, 2)
                engine.save_checkpoint(tmp_path)
            parity.train_engine(engine, same_on_all_ranks, 2, first_step=2)
            return parity.full_weights(engine.module)

    unbroken = ranks(2).run(run, 2)[0]
    runs.assert_same(ranks(2).run(run, 2, load=True)[0], unbroken)
    for size, stage in ((4, 3), (2, 0)):
        torch.testing.assert_close(ranks(size).run(run, stage, load=True)[-1], unbroken)


def test_the_state_follows_a_rebuild_and_another_initialize(ranks):
    def check():
        reference, model = seeded(Net), seeded(Net)
        expected, optimizer = (odd.Wrapper(each.parameters()) for each in (reference, model))
        for each, own in ((reference, expected), (model, optimizer)):
            each.stem.requires_grad_(False)
            parity.train_reference(each, plain_loss, own, 1)
        for stage in (0, 2, 3, 0):
            engine = zerocore.initialize(
                model=model, optimizer=optimizer, config=config_for(stage)
            )[0]
            for _ in range(2):
                parity.train_reference(reference, plain_loss, expected, 1)
                saved = copy.deepcopy(engine.optimizer.state_dict())
                engine.offload_states()
                engine.reload_states()
                if engine.global_steps == 0:
                    engine.optimizer.load_state_dict(saved)
                parity.train_engine(engine, plain_loss, 1)
                for each in (reference, model):
                    each.stem.requires_grad_(stage >= 2)
            parity.assert_same_weights(model, reference)
        engine.destroy()

    ranks(2).run(check)


def test_reading_and_writing_full_state(ranks):
    def check():
        reference = seeded(Net)
        expected = odd.SignMomentum(reference.parameters())
        parity.train_reference(reference, plain_loss, expected, 1)
        with engine_for(seeded(Net), config_for(3), odd.SignMomentum) as engine:
            parity.train_engine(engine, plain_loss, 1)
            for own, other in zip(engine.parameters(), reference.parameters(), strict=True):
                mean = expected.state[other]["mean"]
                torch.testing.assert_close(safe_get_full_optimizer_state(own, "mean"), mean)
                safe_set_full_optimizer_state(own, mean.neg_(), "mean")
            parity.train_reference(reference, plain_loss, expected, 1)
            parity.train_engine(engine, plain_loss, 1)
            parity.assert_same_weights(engine.module, reference)

    ranks(2).run(check)


def test_groups_without_a_rate_are_reported(ranks):
    def lines():
        with engine_for(Net(), config_for(2, steps_per_print=1), odd.SignMomentum) as engine:
            with logged("INFO") as messages:
                parity.train_engine(engine, plain_loss, 1)
            return messages

    (line,) = ranks(2).run(lines)[0]
    assert "| norm" in line and "lr" not in line


def test_buckets_with_small_shards_share_an_all_to_all(ranks):
    def count():
        spy = {"autospec": True, "side_effect": GlooCollectives.all_to_all}
        with mock.patch.object(GlooCollectives, "all_to_all", **spy) as all_to_all:
            check_parity(Net, config_for(3, **GLOO), make_optimizer=odd.Factored, steps=1)
        return all_to_all.call_count

    def check():
        assert count() == 3  # Weights and gradients to their owners, and weights back.
        with mock.patch.object(exchange, "_BATCH_NUMEL", 100):
            assert count() > 9

    ranks(3).run(check)


@pytest.mark.parametrize("precision", [{}, runs.BF16])
def test_ranks_do_not_drift_apart_at_stage_0_if_the_step_is_random(ranks, precision):
    class Langevin(optim.SGD):
        def step(self, closure=None):
            for _, parameter in odd.with_gradients(self):
                parameter.data -= 0.1 * parameter.grad + 0.01 * torch.randn_like(parameter)

    def weights():
        with engine_for(seeded(Net), config_for(0, **precision), Langevin) as engine:
            parity.train_engine(engine, plain_loss, 2)  # It seeds each rank differently.
            return {name: p.detach().float().cpu() for name, p in engine.module.named_parameters()}

    runs.assert_same(*ranks(2).run(weights))


@pytest.mark.parametrize(("stage", "couples"), [(0, None), (2, True)])
def test_state_in_a_list_is_not_left_out_of_a_checkpoint(ranks, tmp_path, stage, couples):
    class Listed(optim.SGD):
        couples_parameters = couples

        def __init__(self, parameters):
            super().__init__(parameters)
            self.constant = torch.ones(3)
            self.means = [torch.zeros_like(each) for each in self.param_groups[0]["params"]]

        def step(self, closure=None):
            for mean, parameter in zip(self.means, self.param_groups[0]["params"], strict=True):
                parameter.data -= mean.data.lerp_(parameter.grad, 0.5)

    def check():
        with engine_for(seeded(Net), config_for(stage), Listed) as engine:
            engine.save_checkpoint(tmp_path)
            parity.train_engine(engine, plain_loss, 1)
            with pytest.raises(CheckpointError, match="`means`, which a checkpoint would lack"):
                engine.save_checkpoint(tmp_path)

    ranks(2).run(check)
