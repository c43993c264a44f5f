"""The engine's verbs, as a training script uses them."""

import argparse
import json
import logging

import pytest
import torch
import torch.distributed as dist

import zerocore
from tests.parity import (
    STAGES,
    Net,
    assert_nothing_gathered,
    assert_same_weights,
    batch,
    check_parity,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    sgd,
    train_engine,
    train_reference,
)
from tests.ranks import logged
from zerocore.errors import ConfigError, UsageError


def reference_after(steps, gas):
    reference = seeded(Net)
    train_reference(reference, plain_loss, sgd(reference.parameters()), steps, gas)
    return reference


@pytest.mark.parametrize("stage", STAGES)
def test_counters_follow_the_window(ranks, stage):
    def check():
        with engine_for(seeded(Net), config_for(stage, 2)) as engine:
            assert engine.get_global_grad_norm() is None
            seen = []
            for index in range(4):
                loss = plain_loss(engine, dist.get_rank(), index)
                assert engine.backward(loss) == loss / 2
                boundary = engine.is_gradient_accumulation_boundary()
                engine.step()
                seen.append((boundary, engine.was_step_applied(), engine.global_steps))
                if not boundary:
                    engine.zero_grad()  # As scripts for DeepSpeed do; it must not lose the window.
            assert seen == [(False, False, 0), (True, True, 1), (False, False, 1), (True, True, 2)]
            assert (engine.micro_steps, engine.global_samples) == (4, 32)
            assert_same_weights(engine.module, reference_after(2, gas=2))

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("managed", [True, False])
def test_stepping_only_at_boundaries_with_a_short_last_window(ranks, stage, managed):
    def check():
        reference = seeded(Net)
        optimizer = sgd(reference.parameters())
        config = config_for(stage, 3, managed_gradient_accumulation=managed, gradient_clipping=0)
        with engine_for(seeded(Net), config) as engine:
            for window in ([0, 1, 2], [3]):
                for index in window:
                    if managed:
                        engine.set_gradient_accumulation_boundary(index == window[-1])
                    engine.backward(plain_loss(engine, dist.get_rank(), index))
                    sum(plain_loss(reference, rank, index) / 6 for rank in range(2)).backward()
                engine.step()
                optimizer.step()
                optimizer.zero_grad()
            assert_same_weights(engine.module, reference)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [0, 1])
def test_no_sync_talks_to_nobody(ranks, stage):
    def backward(engine, loss):
        with engine.no_sync():
            engine.backward(loss)
            dist.barrier() if dist.get_rank() else None
        dist.barrier() if not dist.get_rank() else None

    ranks(2).run(check_parity, Net, config_for(stage, 2), backward=backward)


@pytest.mark.parametrize("stage", STAGES)
def test_zero_grad_drops_a_finished_window(ranks, stage):
    def backward(engine, loss):
        engine.backward(loss * 7, retain_graph=True)
        engine.optimizer.zero_grad()
        engine.backward(loss)

    ranks(2).run(check_parity, Net, config_for(stage), backward=backward)


@pytest.mark.parametrize("bf16", [False, True])
def test_stage_0_shows_gradients_and_follows_edits(ranks, bf16):
    def check():
        model = seeded(Net)
        config = config_for(0, gradient_clipping=0, bf16={"enabled": bf16})
        with engine_for(model, config, lambda p: torch.optim.SGD(p, lr=1)) as engine:
            before = full_weights(model)
            engine.backward(plain_loss(engine, dist.get_rank(), 0))
            model.stem.weight.grad.mul_(3)
            model.stem.bias.grad = torch.ones_like(model.stem.bias)
            model.head.bias.grad = None
            shown = {
                n: 0 if p.grad is None else p.grad.clone() for n, p in model.named_parameters()
            }
            engine.step()
            torch.testing.assert_close(
                full_weights(model), {n: before[n] - shown[n] for n in shown}
            )
            assert all(parameter.grad is None for parameter in model.parameters())

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_evaluation_without_an_optimizer(ranks, stage):
    def check():
        reference = seeded(Net)
        torch.manual_seed(dist.get_rank())  # The first rank's weights win.
        with engine_for(Net(), config_for(stage), make_optimizer=None) as engine:
            assert engine.optimizer is None and engine.head is engine.module.head
            x = batch(dist.get_rank(), 0).requires_grad_()
            output = engine(x)
            torch.testing.assert_close(output, reference(x))
            output.sum().backward()
            torch.testing.assert_close(x.grad, torch.autograd.grad(reference(x).sum(), x)[0])
            assert_nothing_gathered(engine)
            with pytest.raises(UsageError, match="needs an optimizer"):
                engine.step()

    ranks(2).run(check)


def test_initialize_builds_the_loader_and_scheduler_and_says_so(ranks, tmp_path):
    path = tmp_path / "config.json"
    config = config_for(2, 2, optimizer={"type": "adamw", "params": {"lr": 1.0}})
    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 4}}
    path.write_text(json.dumps(config))

    def check():
        parser = zerocore.add_config_arguments(argparse.ArgumentParser())
        args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
        data = torch.arange(64.0).repeat(8, 1).T
        with logged(logging.INFO) as lines:
            engine, optimizer, loader, scheduler = zerocore.initialize(
                args, Net(), training_data=data
            )
        rates, samples = [], []
        for x in loader:
            samples += x[:, 0].tolist()
            rates.append(optimizer.param_groups[0]["lr"])
            engine.backward(engine(x).mean())
            engine.step()
        assert rates[::2] == pytest.approx([0, 0, 0.5, 0.7925], abs=1e-4)
        assert scheduler is engine.lr_scheduler and engine.config == config
        engine.destroy()
        return samples, "\n".join(lines)

    (first, summary), (second, silence) = ranks(2).run(check)
    assert sorted(first + second) == list(range(64))
    assert all(part in summary for part in ("stage 2", "16 = 4", "fused AdamW", "WarmupLR"))
    assert silence == ""


def test_zero_grad_before_backward_keeps_a_faster_peers_gradient(ranks):
    def loss_of(model, rank, index):
        if rank == 0:
            model(batch(rank, 99))
        return plain_loss(model, rank, index)

    def backward(engine, loss):
        engine.optimizer.zero_grad()
        engine.backward(loss)

    config = config_for(3, same_host_transport=False)
    ranks(2).run(check_parity, Net, config, loss_of, backward=backward)


def test_tensors_outside_the_engine_get_the_windows_share(ranks):
    def check():
        outside = torch.ones((), requires_grad=True)
        with engine_for(Net(), config_for(2, 4)) as engine:
            engine.backward(plain_loss(engine, 0, 0) + outside)
        return outside.grad.item()

    assert ranks(2).run(check) == [0.25, 0.25]


def test_keys_that_forbid_unused_parameters_and_hide_the_norm(ranks):
    def check():
        zero = {"ignore_unused_parameters": False, "compute_grad_norm": False}
        with engine_for(Net(), config_for(2, zero=zero, gradient_clipping=0)) as engine:
            engine.backward(plain_loss(engine, 0, 0))
            engine.step()
            assert engine.was_step_applied() and engine.get_global_grad_norm() is None
            engine.backward(engine.module.stem(batch(0, 0)).sum())
            with pytest.raises(
                UsageError, match=r"No rank has a gradient for blocks.0.norm.weight"
            ):
                engine.step()

    ranks(2).run(check)


def test_changing_the_batch_size(ranks):
    def check():
        with engine_for(seeded(Net), config_for(2, 1)) as engine:
            engine.set_train_batch_size(24)
            train_engine(engine, plain_loss, 2)
            assert_same_weights(engine.module, reference_after(2, gas=3))
            with pytest.raises(ConfigError, match="multiple of 8"):
                engine.set_train_batch_size(20)

    ranks(2).run(check)


def test_misuse_names_the_remedy(ranks):
    def check():
        with pytest.raises(ConfigError, match="by keyword"):
            zerocore.initialize(Net(), config=config_for(0))
        with pytest.raises(ConfigError, match="no config"):
            zerocore.initialize(model=Net())
        with pytest.raises(ConfigError, match="only one"):
            zerocore.initialize(argparse.Namespace(deepspeed_config="a"), Net(), config={})
        with torch.device("meta"), pytest.raises(UsageError, match=r"stem.weight is on the meta"):
            zerocore.initialize(model=Net(), config=config_for(0))
        with pytest.raises(UsageError, match="Run one forward"):
            zerocore.initialize(model=torch.nn.LazyLinear(2), config=config_for(0))

        with engine_for(Net(), config_for(2, fp16={"enabled": True})) as engine:
            output = engine(batch(0, 0))
            with pytest.raises(UsageError, match="scalar"):
                engine.backward(output)
            with pytest.raises(UsageError, match=r"engine.scale\(loss\)"):
                output.sum().backward()
            with pytest.raises(UsageError, match="stage 2"), engine.no_sync():
                pass
            with pytest.raises(UsageError, match=r"engine.step"):
                engine.optimizer.optimizer.step()
        with pytest.raises(UsageError, match="destroyed"):
            engine(batch(0, 0))
        with engine_for(Net(), config_for(1)) as engine, engine.no_sync():
            with pytest.raises(UsageError, match="inside no_sync"):
                engine.step()
            with pytest.raises(UsageError, match="nested"), engine.no_sync():
                pass

    ranks(2).run(check)
