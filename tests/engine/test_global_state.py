"""Several engines in one process, and giving memory back."""

import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import (
    OFFLOADS,
    STAGES,
    TRANSPORTS,
    Block,
    Net,
    adamw,
    assert_same_weights,
    batch,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    sgd,
    train_engine,
    train_reference,
)
from zerocore.comm.shared_memory.arena import own_arena
from zerocore.errors import UnsupportedError, UsageError
from zerocore.utils import safe_get_full_grad, safe_get_local_grad
from zerocore.zero.store import GRAD


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stages", [(0, 3), (3, 3), (3, 1), (2, 2)])
def test_two_engines_in_one_graph(ranks, stages, same_host):
    def check():
        reference = seeded(lambda: nn.Sequential(Block(), Net()))
        train_reference(reference, plain_loss, sgd(reference.parameters()), 2, gas=2, clipping=0)
        model = seeded(lambda: nn.Sequential(Block(), Net()))
        options = {"gradient_clipping": 0, "same_host_transport": same_host}
        configs = [config_for(stage, 2, **options) for stage in stages]
        with engine_for(model[0], configs[0]) as first, engine_for(model[1], configs[1]) as second:
            for index in range(4):
                loss = plain_loss(lambda x: second(first(x)), first.global_rank, index)
                loss.backward() if index % 2 else second.backward(loss)
                first.step()
                second.step()
            assert_same_weights(model, reference)

    ranks(3).run(check)


def test_chained_engines_with_different_loss_scales(ranks):
    def check():
        layers = [nn.Linear(1, 1, bias=False) for _ in range(2)]
        for layer in layers:
            nn.init.constant_(layer.weight, 2.0)
        configs = [config_for(2, fp16={"enabled": True, "loss_scale": s}) for s in (4, 64)]
        with (
            engine_for(layers[0], configs[0]) as first,
            engine_for(layers[1], configs[1]) as second,
        ):
            second.scale(second(first(torch.ones(1).half())).sum()).backward()
            assert [safe_get_full_grad(layer.weight).item() for layer in layers] == [8, 128]

    ranks(2).run(check)


def test_a_teacher_built_after_a_stage_3_student_is_plain(ranks):
    def check():
        with zerocore.zero.Init():
            student = Net()
        with engine_for(student, config_for(3)) as engine:
            teacher, x = Net(), batch(engine.global_rank, 0)
            assert not any(hasattr(parameter, "ds_id") for parameter in teacher.parameters())
            engine.backward((engine(x) - teacher(x)).square().mean())
            engine.step()
            assert engine.was_step_applied() and teacher.stem.weight.grad.shape == (8, 8)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_casting_after_initialize_is_refused_by_name(ranks, stage):
    def check():
        with engine_for(Net(), config_for(stage)) as engine:
            engine.to(engine.device)
            train_engine(engine, plain_loss, 1)
            with pytest.raises(UnsupportedError, match=r"head.weight changed from torch.float32"):
                engine.module.head.double()
                engine.step()
            engine.module.head.float()

    ranks(2).run(check)


@pytest.mark.parametrize("stages", [(3, 3), (3, 1), (2, 3), (0, 0)])
def test_a_second_initialize_takes_over(ranks, stages):
    def check():
        reference, model = seeded(Net), seeded(Net)
        engines = []
        for stage in stages:
            train_reference(reference, plain_loss, sgd(reference.parameters()), 1)
            engines.append(
                zerocore.initialize(model=model, optimizer=sgd, config=config_for(stage))[0]
            )
            train_engine(engines[-1], plain_loss, 1)
        assert_same_weights(model, reference)
        with pytest.raises(UsageError, match="took over"):
            engines[0].step()
        engines[1].destroy()

    ranks(2).run(check)


@pytest.mark.parametrize("same_optimizer", [True, False])
@pytest.mark.parametrize(
    ("first", "second"),
    [((0, {}), (3, {})), ((2, {}), (2, {})), (OFFLOADS[3], (1, {})), ((3, {}), OFFLOADS[1])],
)
def test_a_second_initialize_keeps_every_bit_of_the_masters(ranks, first, second, same_optimizer):
    def check():
        model = seeded(Net)
        optimizer = adamw(model.parameters())

        def initialize(stage, zero):
            config = config_for(stage, zero=zero, bf16={"enabled": True})
            given = optimizer if same_optimizer else adamw
            return zerocore.initialize(model=model, optimizer=given, config=config)[0]

        train_engine(initialize(*first), plain_loss, 2)
        masters = full_weights(model)
        assert not torch.equal(masters["stem.weight"], masters["stem.weight"].bfloat16().float())
        engine = initialize(*second)
        torch.testing.assert_close(full_weights(model), masters, rtol=0, atol=0)
        engine.destroy()

    ranks(3).run(check)


def test_weights_that_become_fp32_start_from_their_masters(ranks):
    def check():
        model, config = seeded(Net), config_for(1, bf16={"enabled": True})
        engine, *_ = zerocore.initialize(model=model, optimizer=adamw, config=config)
        train_engine(engine, plain_loss, 2)
        masters = full_weights(model)
        with engine_for(model.float(), config_for(2)):
            torch.testing.assert_close(dict(model.named_parameters()), masters, rtol=0, atol=0)

    ranks(3).run(check)


def test_a_second_initialize_takes_the_first_ranks_edits_over_the_masters(ranks):
    def check():
        model, config = seeded(Net), config_for(2, bf16={"enabled": True})
        engine, *_ = zerocore.initialize(model=model, optimizer=adamw, config=config)
        train_engine(engine, plain_loss, 2)
        expected = full_weights(model) | {"head.weight": torch.ones(3, 8)}
        if dist.get_rank() == 0:
            nn.init.ones_(model.head.weight)
        with engine_for(model, config):
            torch.testing.assert_close(full_weights(model), expected, rtol=0, atol=0)

    ranks(3).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_optimizer_memory_follows_the_trainable_part(ranks, stage):
    def check():
        model = nn.Sequential(nn.Linear(8, 800), nn.Linear(800, 8), nn.Linear(8, 8))
        model[:2].requires_grad_(False)
        with engine_for(model, config_for(stage), adamw) as engine:
            train_engine(engine, plain_loss, 1)
            assert (
                sum(
                    bucket.store[GRAD].numel()
                    for bucket in engine.train_state.model.trained_buckets
                )
                < 100
            )
            return sum(state["exp_avg"].numel() for state in engine.optimizer.state.values())

    assert sum(ranks(2).run(check)) == (72 if stage else 144)


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("stage", [1, 3])
def test_destroy_returns_the_memory(ranks, stage, same_host):
    def held(trim=False):
        gc.collect()
        accelerator = zerocore.get_accelerator()
        accelerator.empty_cache()
        if trim:  # Otherwise shared pages wait for the next `destroy`.
            own_arena().trim()
        dist.barrier()
        if accelerator.name == "cpu":  # Unlike RSS, these leave out code and split shared pages.
            status = Path("/proc/self/smaps_rollup").read_text()
            return 1024 * sum(map(int, re.findall(r"(?:Anonymous|Pss_Shmem): +(\d+)", status)))
        return accelerator.memory_allocated()

    def check():
        config = config_for(
            stage, zero={"reduce_bucket_size": 10**6}, same_host_transport=same_host
        )
        start, weights = held(trim=True), 8 * 2**21 * 4
        model = nn.Embedding(2**21 + 2**16, 8)  # At stage 3 its state is exactly twice its size.
        engine, *_ = zerocore.initialize(model=model, optimizer=adamw, config=config)
        engine.backward(engine(torch.arange(9)).mean())
        engine.step()
        engine.backward(engine(torch.arange(9)).mean())  # So that there is a gradient shard.
        safe_get_local_grad(model.weight)
        assert held() - start > 2 * weights
        engine.destroy()
        assert held() - start < (1.3 if stage == 1 else 0.8) * weights
        parameter = weakref.ref(model.weight)
        del engine, model, _
        assert held(trim=True) - start < 0.3 * weights and parameter() is None

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [0, 2])
def test_weights_that_were_swapped_out_for_a_save_can_be_put_back(ranks, stage, tmp_path):
    def check():
        with engine_for(seeded(Net), config_for(stage)) as engine:
            backups = [parameter.data for parameter in engine.parameters()]
            for parameter in engine.parameters():
                parameter.data = torch.ones_like(parameter)
            engine.save_16bit_model(tmp_path)
            for parameter, backup in zip(engine.parameters(), backups, strict=True):
                parameter.data = backup
            assert_same_weights(engine.module, seeded(Net), rtol=0, atol=0)

    ranks(2).run(check)
    assert all(value.eq(1).all() for value in torch.load(tmp_path / "pytorch_model.bin").values())


@pytest.mark.parametrize("stages", [(2, 3), (3, 3), (3, 0)])
def test_a_dropped_engine_hands_over_its_optimizer_state(ranks, stages):
    def check():
        reference, model = seeded(Net), seeded(Net)
        plain, optimizer = adamw(reference.parameters()), adamw(model.parameters())
        for stage in stages:
            train_reference(reference, plain_loss, plain, 2)
            engine = zerocore.initialize(
                model=model, optimizer=optimizer, config=config_for(stage)
            )[0]
            train_engine(engine, plain_loss, 2)
            assert_same_weights(model, reference)
            del engine
            gc.collect()

    ranks(2).run(check)
