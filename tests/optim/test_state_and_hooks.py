"""What a script does to `optimizer.state`, and its step hooks, for each way an optimizer runs."""

import collections
import copy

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
from zerocore.errors import UsageError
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

    return [scale, clear, replace, assign, remove_some]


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
