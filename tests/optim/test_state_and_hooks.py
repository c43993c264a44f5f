"""What a script does to `optimizer.state`, and its step hooks, for each way an optimizer runs."""

import collections
import copy
import functools
import io
import types

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import zerocore
from tests import parity
from tests.checkpoint.runs import BF16, assert_same
from tests.optim.odd_optimizers import SignMomentum
from tests.parity import Net, adamw, config_for, engine_for, plain_loss, seeded, sgd
from tests.scripts.gradient_edits import clip_value, drop_and_assign, read_elements, read_norms
from tests.scripts.playing import check_script
from tests.scripts.random_scripts import add_block
from zerocore.errors import UsageError, ZerocoreError
from zerocore.optim.adam import ShardAdam

RUNS = [
    (adamw, "exp_avg", config_for(0)),
    (adamw, "exp_avg", config_for(3)),
    (sgd, "momentum_buffer", config_for(2, same_host_transport=False)),
    (SignMomentum, "mean", config_for(3)),
]


def edits(key):
    def clear(optimizer, model):
        optimizer.state.clear()

    def assign(optimizer, model):
        optimizer.state = collections.defaultdict(dict)

    def remove_some(optimizer, model):
        del optimizer.state[model.stem.weight]
        optimizer.state.pop(model.head.weight)
        optimizer.state[model.head.bias] = {}

    def scale(optimizer, model):
        for parameter in model.parameters():
            optimizer.state[parameter][key].mul_(3)

    def replace(optimizer, model):
        for state in optimizer.state.values():
            state[key] = torch.ones_like(state[key])
            if "step" in state:
                state["step"].zero_()
        optimizer.state[model.stem.weight][key] = torch.arange(64.0).view(8, 8) / 64

    def through_data(optimizer, model):
        for state in optimizer.state.values():
            state[key].data = state[key] / 2
            if "step" in state:
                state["step"].data.add_(3)

    return [scale, clear, through_data, replace, assign, remove_some]


@pytest.mark.parametrize(("kind", "key", "config"), RUNS)
def test_edits_of_the_state(ranks, kind, key, config):
    def check():
        reference, model = seeded(Net), seeded(Net)
        expected = kind(reference.parameters())
        with engine_for(model, config, kind) as engine:
            for index, edit in enumerate([*edits(key), None]):
                parity.train_reference(reference, plain_loss, expected, 1)
                parity.train_engine(engine, plain_loss, 1)
                parity.assert_same_weights(model, reference)
                if edit is not None:
                    edit(expected, reference)
                    edit(engine.optimizer if index % 2 else engine.optimizer.optimizer, model)

    ranks(3).run(check)


def test_a_held_dict_stays_live_and_a_save_has_its_edits(ranks, tmp_path):
    def check():
        with engine_for(seeded(Net), config_for(3, **BF16), adamw) as engine:
            weight = engine.module.stem.weight
            assert weight not in engine.optimizer.state and not engine.optimizer.state
            state = engine.optimizer.state[weight]
            parity.train_engine(engine, plain_loss, 2)
            assert state["step"] == 2
            state["step"] = 7
            engine.save_checkpoint(tmp_path)
            saved = copy.deepcopy(state)
            parity.train_engine(engine, plain_loss, 1)
            assert state["step"] == 8
            engine.load_checkpoint(tmp_path)
            assert_same(dict(state), saved)
            state["exp_avg"] = torch.zeros(5, 5)
            with pytest.raises(UsageError, match=r"'exp_avg' of shape \[5, 5\] for stem.weight"):
                engine.optimizer.state_dict()
        assert type(engine.optimizer.optimizer.state) is collections.defaultdict

    ranks(2).run(check)


@pytest.mark.parametrize(("kind", "config"), [(kind, config) for kind, _, config in RUNS])
def test_step_hooks_run_once_on_whole_weights(ranks, kind, config):
    def recorder(model, seen, name):
        def record(optimizer, args, kwargs):
            with zerocore.zero.GatheredParameters(model.parameters()):
                seen.append({name: [p.detach().clone() for p in model.parameters()]})

        return record

    def run(train, start):
        model, seen = seeded(Net), []
        optimizer = kind(model.parameters())
        optimizer.register_step_pre_hook(recorder(model, seen, "before"))
        later = start(model, optimizer)
        getattr(later, "optimizer", later).register_step_post_hook(recorder(model, seen, "after"))
        with register_optimizer_step_post_hook(recorder(model, seen, "global")):
            train(model, later)
        return seen, later

    def check():
        expected, _ = run(
            lambda model, optimizer: parity.train_reference(model, plain_loss, optimizer, 2),
            lambda model, optimizer: optimizer,
        )
        actual, engine = run(
            lambda model, engine: parity.train_engine(engine, plain_loss, 2),
            lambda model, own: zerocore.initialize(model=model, optimizer=own, config=config)[0],
        )
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        assert isinstance(engine.train_state.optimizer, ShardAdam) == (kind is adamw)
        with pytest.raises(UsageError, match=r"Call engine.step\(\)"):
            engine.optimizer.optimizer.step()
        engine.destroy()

    ranks(2).run(check)


@pytest.mark.parametrize(
    ("kind", "config"),
    [*((kind, config) for kind, _, config in RUNS), (SignMomentum, config_for(0))],
)
def test_step_hooks_read_and_edit_the_clipped_gradient(ranks, kind, config):
    def script(run):
        def hook(act):
            return lambda *_: act(run)

        def before(run):
            read_norms(run)
            clip_value(run)
            drop_and_assign(run)

        with run.optimizer.register_step_pre_hook(hook(before)):
            run.train(2)
        if dist.get_rank() == 0:
            run.optimizer.register_step_pre_hook(hook(read_elements))
            run.optimizer.register_step_post_hook(hook(read_norms))
        run.train(2)

    ranks(3).run(check_script, script, config | {"gradient_clipping": 0.1}, kind)


def test_a_dict_that_was_assigned_does_not_come_back_in_a_rebuild(ranks):
    def script(run):
        run.train(1)
        run.optimizer.state = copy.copy(run.optimizer.state)
        run.train(2)
        add_block(run)
        run.train(1)

    ranks(2).run(check_script, script, config_for(0), adamw)


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(("kind", "config"), [(kind, config) for kind, _, config in RUNS])
def test_the_scripts_own_optimizer_loads_its_state_dict_and_pytorchs(ranks, kind, config):
    def script(run):
        other = seeded(Net)
        parity.train_reference(other, plain_loss, theirs := kind(other.parameters()), 1)
        run.train(2)
        for saved in (through_a_file(run.optimizer.state_dict()), theirs.state_dict()):
            run.optimizer.param_groups[0]["lr"] = 0.02
            run.train(1)
            run.optimizer.load_state_dict(saved)
            run.train(2)

    ranks(3).run(check_script, script, config, kind)


@pytest.mark.parametrize("kind", [adamw, torch.optim.Adafactor])
def test_one_ranks_share_does_not_pass_for_the_whole_state(ranks, kind):
    def check():
        refusal = pytest.raises(UsageError, match="only one rank's share")
        with engine_for(seeded(Net), config_for(2), kind) as engine:
            parity.train_engine(engine, plain_loss, 1)
            dist.all_gather_object(shares := [None] * 2, engine.optimizer.optimizer.state_dict())
            with refusal:
                engine.optimizer.load_state_dict(shares[1 - dist.get_rank()])
        optimizer = kind((model := Net()).parameters())
        optimizer.load_state_dict(shares[0])
        with pytest.raises(ZerocoreError, match="only one rank's share"):
            zerocore.initialize(model=model, optimizer=optimizer, config=config_for(2))

    ranks(2).run(check)


def maximize(optimizer):
    optimizer.param_groups[0]["maximize"] = True


def clamp_after_each_step(optimizer):
    """As pruning libraries replace `step`."""
    original = optimizer.step

    @functools.wraps(type(optimizer).step)
    def step(self):
        original()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.clamp_(-0.2, 0.2)

    optimizer.step = types.MethodType(step, optimizer)


@pytest.mark.parametrize("change", [maximize, clamp_after_each_step])
def test_adam_leaves_the_fused_op_when_it_is_changed(ranks, change):
    def script(run):
        torch.optim.lr_scheduler.StepLR(run.optimizer, 9)
        run.train(2)
        if hasattr(run, "engine"):
            assert isinstance(run.engine.train_state.optimizer, ShardAdam)
        change(run.optimizer)
        run.train(2)

    ranks(2).run(check_script, script, config_for(3), adamw)


@pytest.mark.parametrize("moments", ["fp32", "bf16"])
def test_checkpoints_move_between_fused_adam_and_its_own_step(ranks, tmp_path, moments):
    def changed(change):
        def make(parameters):
            change(optimizer := adamw(parameters))
            return optimizer

        return make

    def resumed(kind, config):
        with engine_for(Net(), config, kind) as engine:
            engine.load_checkpoint(tmp_path)
            parity.train_engine(engine, plain_loss, 1)
            return parity.full_weights(engine.module)

    def save(kind, config):
        with engine_for(seeded(Net), config, kind) as engine:
            parity.train_engine(engine, plain_loss, 2)
            engine.save_checkpoint(tmp_path)

    def check():
        plain = config_for(2)
        save(adamw, config_for(2, data_types={"optimizer_state_dtype": moments}))
        expected = resumed(adamw, plain)
        torch.testing.assert_close(resumed(changed(maximize), plain), expected)  # As it was saved.
        clamped = {name: weight.clamp(-0.2, 0.2) for name, weight in expected.items()}
        torch.testing.assert_close(resumed(changed(clamp_after_each_step), plain), clamped)
        save(changed(maximize), plain)
        torch.testing.assert_close(resumed(adamw, plain), resumed(changed(maximize), plain))

    ranks(2).run(check)
