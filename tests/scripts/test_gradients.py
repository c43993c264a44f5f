"""Between backward and step, `.grad` behaves as PyTorch's does."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.parity import (
    OFFLOADS,
    PLACEMENTS,
    STAGES,
    Net,
    adamw,
    batch,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    sgd,
)
from tests.scripts.gradient_edits import EDITS, READS, clip_norm, read_elements, read_norms
from tests.scripts.playing import Engine, check_script
from zerocore.errors import RankMismatchError, UsageError
from zerocore.step.loss_scale import LossScaler

GLOO = {"same_host_transport": False}


@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_each_edit_takes_effect(ranks, stage, zero):
    def script(run):
        for edit in EDITS:
            run.train(1, lambda edit=edit: (edit(run), read_elements(run)))

    ranks(2).run(check_script, script, config_for(stage, 1, zero))
    if not zero:
        ranks(3).run(check_script, script, config_for(stage, 2, **GLOO), adamw)


@pytest.mark.parametrize("stage", STAGES)
def test_one_rank_reads_while_the_others_go_on(ranks, stage):
    def script(run):
        def look(read):
            if run.is_first:
                read(run)
            clip_norm(run)
            if run.is_first:
                read(run)

        for read in READS:
            run.train(1, lambda read=read: look(read))
            run.train(1, lambda read=read: run.is_first and read(run))

    ranks(3).run(check_script, script, config_for(stage, **GLOO))


@pytest.mark.parametrize(
    ("stage", "gas", "same_host"), [(0, 2, True), (1, 2, False), (2, 1, True), (3, 2, False)]
)
def test_one_rank_reads_while_the_others_wait_in_a_barrier(ranks, stage, gas, same_host):
    def script(run):
        def look():
            if run.is_first:
                read_norms(run)
                read_elements(run)
            dist.barrier()

        run.train(2 * gas, look)

    ranks(2).run(check_script, script, config_for(stage, gas, same_host_transport=same_host))


@pytest.mark.parametrize("stage", [1, 2])
def test_a_rank_that_is_slow_to_look_gets_the_same(ranks, stage):
    def script(run):
        def look():
            for read in (clip_norm, read_norms):
                time.sleep(0.7 * (isinstance(run, Engine) and not run.is_first and not run.index))
                read(run)

        run.train(2, look)

    ranks(2).run(check_script, script, config_for(stage, 2, **GLOO))


@pytest.mark.parametrize("stage", [0, 1])
def test_a_first_look_after_the_peers_have_gone_on_shows_this_ranks_own(ranks, stage):
    def script(run):
        run.backward()
        if run.is_first and isinstance(run, Engine):
            own = seeded(Net)
            (plain_loss(own, 0, 0) / 2).backward()
            torch.testing.assert_close(run.model.head.weight.grad, own.head.weight.grad)
        run.step()
        run.train(5, lambda: run.is_first and read_elements(run))

    ranks(2).run(check_script, script, config_for(stage, 2, **GLOO))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_loss_scale_does_not_show(ranks, stage):
    def script(run):
        for edit in EDITS:
            run.train(1, lambda edit=edit: (read_norms(run), edit(run)))

    def check():
        def scaled(_):
            return LossScaler(1000.0)

        with pytest.MonkeyPatch.context() as patch:  # In fp32, so that the tolerance can be tight.
            patch.setattr(LossScaler, "from_config", scaled)
            check_script(script, config_for(stage, 2), calls_engine=stage > 0)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [0, 2])
def test_clamping_does_not_hide_that_the_loss_scale_overflows(ranks, stage):
    def check():
        settings = config_for(stage, fp16={"enabled": True, "initial_scale_power": 4})
        with engine_for(seeded(Net), settings) as engine:
            engine.module.head.bias.register_hook(lambda gradient: gradient + torch.inf)
            for alone in (False, True):
                engine.backward(plain_loss(engine, dist.get_rank(), 0))
                if not alone:
                    nn.utils.clip_grad_value_(engine.parameters(), 1.0)
                elif dist.get_rank() == 0:
                    assert nn.utils.clip_grad_norm_(engine.parameters(), 1e9).isinf()
                engine.step()
                assert not engine.was_step_applied()

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_zero_grad_of_the_model_and_of_the_scripts_optimizer(ranks, stage):
    def script(run):
        for owner in ("model", "optimizer", "head", "engine"):
            for _ in range(run.gas):
                run.zero_grad(owner)
                run.backward(factor=7)
                run.zero_grad(owner, set_to_none=owner != "optimizer")
                run.backward()
                run.step()
                run.zero_grad(owner)

    for gas in (1, 2):
        ranks(2).run(check_script, script, config_for(stage, gas, same_host_transport=gas == 1))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("calls_engine", [True, False])
def test_a_backward_that_fails_is_kept_or_dropped_as_in_pytorch(ranks, stage, calls_engine):
    def script(run):
        for owner in (None, "model", "engine", "optimizer"):
            for _ in range(run.gas):
                run.failed_backward(run.model.blocks[1].up)
                if owner:
                    run.zero_grad(owner)
                run.train(1)

    settings = config_for(stage, 2, same_host_transport=calls_engine)
    ranks(2).run(check_script, script, settings, calls_engine=calls_engine)


@pytest.mark.parametrize("stage", STAGES)
def test_a_gan_drops_its_stale_gradients(ranks, stage):
    def play(generator, critic, backward, steps, ranks):
        for index in range(3):
            critic.zero_grad()
            for rank in ranks:
                backward(1, critic(generator(batch(rank, index)).detach()).square().mean())
            steps[1]()
            generator.zero_grad()
            for rank in ranks:
                backward(0, (critic(generator(batch(rank, index))) - 1).square().mean())
            steps[0]()

    def check():
        plain = [seeded(lambda: nn.Linear(8, 8)), seeded(Net)]
        models = copy.deepcopy(plain)
        steps = [sgd(each.parameters()).step for each in plain]
        play(*plain, lambda _, loss: (loss / 2).backward(), steps, [0, 1])
        settings = config_for(stage, gradient_clipping=0)
        with engine_for(models[0], settings) as first, engine_for(models[1], settings) as second:
            engines = first, second
            steps = first.step, second.step
            play(*models, lambda i, loss: engines[i].backward(loss), steps, [dist.get_rank()])
            for model, expected in zip(models, plain, strict=True):
                torch.testing.assert_close(full_weights(model), dict(expected.named_parameters()))

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_a_rank_that_skips_its_batch_may_call_zero_grad(ranks, stage):
    def script(run):
        run.backward(ranks=[0])
        if isinstance(run, Engine):
            run.engine.train_state.model.order.barrier("the test")  # Rank 0's gradient arrives.
            if not run.is_first:
                run.zero_grad("model")
                run.zero_grad("engine")
        run.step()

    ranks(2).run(check_script, script, config_for(stage, **GLOO))


def drop_all(model, rank):
    if rank == 1:
        model.zero_grad()


def drop_one(model, rank):
    if rank == 1:
        model.head.weight.grad = None


def scale_by_rank(model, rank):
    model.head.weight.grad.mul_(2 + rank)


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (drop_all, r"zero_grad\(\) was called on rank 1 but not on ranks 0, 2.* stem.weight"),
        (drop_one, "Rank 1 edited the gradient of head.weight .*and rank 0 did not"),
        (scale_by_rank, "edited the gradient of head.weight with different values"),
    ],
)
def test_ranks_that_treat_gradients_differently_all_raise(ranks, act, words):
    def script(run):
        if isinstance(run, Engine):
            run.backward(factor=9)
            act(run.model, dist.get_rank())
            with pytest.raises(RankMismatchError, match=words):
                run.step()
        run.train(1)

    for stage in STAGES:
        ranks(3).run(check_script, script, config_for(stage, same_host_transport=stage == 2))


@pytest.mark.parametrize("stage", STAGES)
def test_gradients_that_each_rank_computes_itself_are_averaged(ranks, stage):
    def script(run):
        parameters = list(run.model.parameters())
        if isinstance(run, Engine):
            loss = plain_loss(run.engine, dist.get_rank(), 0)
            for parameter, own in zip(
                parameters, torch.autograd.grad(loss, parameters), strict=True
            ):
                parameter.grad = own
        else:
            run.backward()
        run.step()

    ranks(2).run(check_script, script, config_for(stage))


@pytest.mark.parametrize("stage", STAGES)
def test_a_later_hook_edits_the_gradient(ranks, stage):
    def script(run):
        def halve(parameter):
            parameter.grad.mul_(0.5)

        for parameter in run.model.parameters():
            if isinstance(run, Engine):
                parameter.register_post_accumulate_grad_hook(halve)
            else:  # The reference adds the ranks' gradients up in `.grad`.
                parameter.register_hook(lambda gradient: gradient * 0.5)
        run.train(2)

    ranks(2).run(check_script, script, config_for(stage))


def without_head(parameters):
    return sgd(list(parameters)[:-2])


@pytest.mark.parametrize(("stage", "zero"), [*((stage, {}) for stage in STAGES), OFFLOADS[3]])
def test_a_second_optimizer_trains_what_is_in_no_group(ranks, stage, zero):
    def script(run):
        second = (
            adamw(run.model.head.parameters()) if run.gas == 1 else sgd(run.model.head.parameters())
        )
        for index in range(4 * run.gas):
            run.backward()
            if index % 3 == 0:
                clip_norm(run)
            is_boundary = run.is_boundary
            run.step()
            if is_boundary and index != run.gas - 1:  # It also adds up over two windows.
                second.step()
                second.zero_grad()

    ranks(2).run(check_script, script, config_for(stage, 1, zero), without_head)
    settings = config_for(stage, 2, zero, **GLOO)
    ranks(3).run(check_script, script, settings, without_head, calls_engine=False)


def test_stage_3_names_an_ungrouped_gradient_that_it_had_no_room_for(ranks):
    def check():
        settings = config_for(3, zero={"stage3_max_live_parameters": 20})
        with engine_for(seeded(Net), settings, without_head) as engine:
            engine.backward(plain_loss(engine, 0, 0))
            with pytest.raises(UsageError, match=r"head.weight.*add_param_group"):
                engine.module.head.weight.grad.norm()
            engine.module.zero_grad()
            assert engine.module.head.weight.grad is None

    ranks(2).run(check)


def test_a_gradient_that_is_kept_too_long_says_so(ranks):
    def check():
        with engine_for(seeded(Net), config_for(2)) as engine:
            engine.backward(plain_loss(engine, 0, 0))
            gradient = engine.module.head.weight.grad
            expected, on_host = gradient.clone(), gradient.detach().cpu()
            engine.step()
            torch.testing.assert_close(on_host.clone(), expected.cpu(), rtol=0, atol=0)
            with pytest.raises(UsageError, match=r"head.weight is gone.*clone\(\)"):
                gradient.norm()

    ranks(2).run(check)


def test_looking_takes_few_rounds_and_not_looking_none(ranks):
    def check():
        with engine_for(seeded(lambda: Net(depth=12)), config_for(2, **GLOO)) as engine:
            channel, run, rounds = engine.train_state.model.order.channel, Engine(engine), []
            run.train(3)
            for between in (lambda: None, lambda: clip_norm(run)):
                before = channel.rounds
                run.model.zero_grad()
                run.train(1, between)
                rounds.append(channel.rounds - before)
        assert "grad" not in vars(nn.Parameter)
        return rounds

    assert ranks(2).run(check)[0] == [4, 9]


def test_complex_gradients_and_weights_sharded_within_nodes(ranks):
    class Spectral(Net):
        def __init__(self):
            super().__init__()
            self.filter = nn.Parameter(torch.randn(5, 8, dtype=torch.complex64))

        def forward(self, x):
            return super().forward(x + (torch.fft.rfft(x) @ self.filter).real / 8)

    def script(run):
        def look():
            clip_norm(run)
            run.model.filter.grad.mul_(torch.tensor([1j] * 8))
            run.model.filter.grad.real[0] = 0.1
            run.log(torch.view_as_real(run.model.filter.grad))
            run.log(run.model.stem.weight.grad)

        run.train(2, look)

    settings = config_for(3, zero={"zero_hpz_partition_size": 2}, **GLOO)
    ranks(4).run(check_script, script, settings, make_model=Spectral)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_trained_tensor_that_is_no_parameter(ranks, stage):
    def check():
        factor = torch.ones(8, requires_grad=True)
        settings = config_for(stage, gradient_clipping=0)
        with engine_for(Net(), settings, lambda p: torch.optim.SGD([*p, factor], lr=1)) as engine:
            for expected in (0.25, -0.5):
                engine.backward(plain_loss(engine, 0, 0) + factor.sum() * (1 + dist.get_rank()))
                assert factor.grad.tolist() == [1.5] * 8
                factor.grad /= 2
                engine.step()
                assert factor.grad is None and factor.tolist() == [expected] * 8

    ranks(2).run(check)


@pytest.mark.parametrize("size", [1, 2])
def test_edits_go_with_the_gradient_that_is_dropped(ranks, size):
    def script(run):
        run.backward()
        clip_norm(run)
        run.zero_grad("engine")
        run.train(2)

    ranks(size).run(check_script, script, config_for(2))


@pytest.mark.parametrize("stage", [0, 2])
def test_compiled_code_sees_and_edits_gradients(ranks, stage):
    def script(run):
        @torch.compile(backend="eager")
        def clip(parameters):
            norm = nn.utils.clip_grad_norm_(parameters, 0.01)
            parameters[0].grad = None
            return norm

        run.train(2, lambda: run.log(clip(list(run.model.head.parameters()))))

    ranks(2).run(check_script, script, config_for(stage))
