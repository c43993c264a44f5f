"""`state_dict()` has every applied step, on whichever ranks call it, and lands nothing."""

import copy
import io
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import full_weights
from tests.ranks import logged
from tests.zenflow.running import (
    CLOSE,
    EXACT,
    PRECISIONS,
    Probe,
    gradients_at,
    pair_for,
    probe_engine,
    slow_down,
    train,
    whole_state,
    zenflow_config,
)

MID_WINDOW = 6  # A result is pending, and the next window has one step.


def cloned(state):
    return {name: value.clone() for name, value in state.items()}


def after_flush(engine):
    engine.flush()
    return cloned(dict(engine.module.named_parameters()))


@pytest.mark.parametrize(
    ("size", "stage", "precision", "zenflow", "same_host"),
    [
        (1, 2, "fp32", {}, True),
        (2, 1, "bf16", {"overlap_step": False}, True),
        (3, 2, "fp32", {}, False),
        (2, 2, "fp16", {"update_interval": "auto", "offload": True}, False),
    ],
)
def test_all_ranks_read_at_each_step(ranks, size, stage, precision, zenflow, same_host):
    def check():
        options = {"same_host_transport": same_host, **PRECISIONS[precision]}
        config = zenflow_config(stage, zenflow=zenflow, **options)
        with probe_engine(config) as engine:
            train(engine, range(12))
            unread = whole_state(engine)
        with pair_for(config) as pair:
            for step in range(12):
                slow_down(pair.engine, step)
                pair.step(gradients_at(step))
                state = cloned(pair.engine.module.state_dict())
                (reference := copy.deepcopy(pair.serial)).flush()
                for name, expected in reference.weights().items():
                    rounding = {"rtol": max(CLOSE["rtol"], torch.finfo(state[name].dtype).eps)}
                    torch.testing.assert_close(state[name].float(), expected, **CLOSE | rounding)
            torch.testing.assert_close(whole_state(pair.engine), unread, **EXACT)
            torch.testing.assert_close(state, after_flush(pair.engine), **EXACT)

    ranks(size).run(check)


@pytest.mark.parametrize("same_host", [True, False])
@pytest.mark.parametrize("readers", [[0], [1, 2]])
def test_some_ranks_read_while_the_others_do_something_else(ranks, readers, same_host):
    def read(engine):
        return cloned(engine.state_dict()) if dist.get_rank() in readers else None

    def check():
        config = zenflow_config(same_host_transport=same_host, **PRECISIONS["bf16"])
        with probe_engine(config) as engine:
            train(engine, range(MID_WINDOW + 1))
            unread = after_flush(engine)
        with probe_engine(config) as engine:
            for step in range(MID_WINDOW + 1):
                read(engine)  # The others are in backward.
                train(engine, [step])
            states = [read(engine)]
            dist.barrier()
            whole_state(engine)  # Which changes the state's form.
            states.append(read(engine))
            dist.barrier()
            torch.testing.assert_close(after_flush(engine), unread, **EXACT)
            for state in filter(None, states):
                torch.testing.assert_close(list(state.values()), list(unread.values()), **EXACT)

    ranks(3).run(check)


@pytest.mark.parametrize("same_host", [True, False])
def test_stage_3_has_them_in_sharded_persistent_and_gathered_parameters(ranks, same_host):
    def check():
        config = zenflow_config(3, same_host_transport=same_host)
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 80
        with pair_for(config) as pair:
            for step in range(MID_WINDOW):
                pair.step(gradients_at(step))
            model = pair.engine.module
            persistent = model.state_dict()["tall"].clone()
            if dist.get_rank() == 1:
                torch.save(model.state_dict(), file := io.BytesIO())
            dist.barrier()
            with zerocore.zero.GatheredParameters(model.parameters()):
                gathered = cloned(model.state_dict()) if dist.get_rank() == 1 else None
            pair.flush()
            flushed = full_weights(model)
            torch.testing.assert_close(persistent, flushed["tall"], **EXACT)
            if gathered:
                torch.testing.assert_close(gathered, flushed, **EXACT)
                saved = dict(torch.load(io.BytesIO(file.getvalue())))
                torch.testing.assert_close(saved, flushed, check_device=False, **EXACT)

    ranks(2).run(check)


def test_tied_and_local_parameters(ranks):
    def check():
        model = Probe()
        model.head = nn.Module()
        model.head.weight = model.wide
        zerocore.mark_local(model.tall)
        with probe_engine(zenflow_config(), model) as engine:
            train(engine, range(MID_WINDOW))
            state = model.state_dict()
            assert state["wide"].data_ptr() == state["head.weight"].data_ptr()
            torch.save(state, file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()))
            assert saved.pop("head.weight").data_ptr() == saved["wide"].data_ptr()
            assert {type(value) for value in saved.values()} == {torch.Tensor}
            torch.testing.assert_close(dict(saved), after_flush(engine), **EXACT)

    ranks(2).run(check)


def test_values_act_as_if_they_shared_the_parameters_memory(ranks):
    def check():
        with probe_engine(zenflow_config()) as engine:
            model = engine.module
            train(engine, range(MID_WINDOW))
            kept, expected = model.state_dict(), cloned(model.state_dict())
            for state in (model.state_dict(), expected):
                state["wide"].data[1].fill_(7)
                torch._foreach_mul_([state["tall"]], 0.5)
            torch.testing.assert_close(model.wide, expected["wide"], **EXACT)
            torch.testing.assert_close(after_flush(engine), expected, **EXACT)
            train(engine, range(2))
            torch.testing.assert_close(dict(kept), dict(model.named_parameters()), **EXACT)

    ranks(2).run(check)


def test_an_edit_of_a_parameter_is_read_as_it_would_land(ranks):
    def check():
        with probe_engine(zenflow_config()) as engine:
            train(engine, range(MID_WINDOW - 1))
            engine.module.wide.data[2] = 3
            state = cloned(engine.module.state_dict())
            torch.testing.assert_close(state, after_flush(engine), **CLOSE)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [2, 3])
def test_loaded_weights_get_no_update_of_the_old_ones(ranks, stage):
    def check():
        loaded = gradients_at(77)
        with probe_engine(zenflow_config(stage)) as engine:
            train(engine, range(MID_WINDOW))
            engine.flush()
            flushed = full_weights(engine.module)
        with probe_engine(zenflow_config(stage)) as engine:
            train(engine, range(MID_WINDOW))
            if stage == 2 and dist.get_rank() == 0:  # Its peer has gone on to the load.
                torch.testing.assert_close(cloned(engine.module.state_dict()), flushed, **EXACT)
            engine.module.load_state_dict(loaded)
            if stage == 2:
                torch.testing.assert_close(cloned(engine.module.state_dict()), loaded, **EXACT)
            engine.flush()
            torch.testing.assert_close(full_weights(engine.module), loaded, **EXACT)

    ranks(2).run(check)


def test_destroy_leaves_them_in_the_model(ranks):
    def check():
        with probe_engine(zenflow_config()) as engine:
            train(engine, range(MID_WINDOW))
            state = cloned(engine.module.state_dict())
        torch.testing.assert_close(cloned(engine.module.state_dict()), state, **EXACT)

    ranks(2).run(check)


def test_a_failed_update_is_named_and_the_weights_are_still_given(ranks):
    def check():
        with logged() as messages, probe_engine(zenflow_config()) as engine:
            train(engine, range(MID_WINDOW))
            if dist.get_rank() == 1:
                engine.train_state.optimizer.worker.update(lambda: 1 / 0).result()
            state = cloned(engine.module.state_dict())
            torch.testing.assert_close(state, dict(engine.module.named_parameters()), **EXACT)
        assert "lack the updates" in messages[0] and "ZeroDivisionError" in messages[1]

    ranks(2).run(check)


LAST_RANK_SAVES = """
import os, sys, time
import psutil, torch, torch.distributed as dist, zerocore
from tests.zenflow.running import *
from zerocore.optim.zenflow import pending

pending._EXIT_PATIENCE_SECONDS = 0.2
zerocore.init_distributed()
with probe_engine(zenflow_config()) as engine:
    train(engine, range(6))
expected = dict(engine.module.state_dict())
model = Probe()
engine, *_ = zerocore.initialize(
    model=model, optimizer=two_groups(model.parameters()), config=zenflow_config(),
    lr_scheduler=shrinking_rate,
)
train(engine, range(6))
dist.all_gather_object(pids := [0, 0], os.getpid())
if dist.get_rank() == 1:
    dist.destroy_process_group()
    sys.exit()
while psutil.pid_exists(pids[1]):
    time.sleep(0.05)
torch.testing.assert_close(dict(model.state_dict()), expected, **EXACT)
print("complete")
"""


def test_a_rank_saves_after_its_peer_has_exited(tmp_path):
    (script := tmp_path / "train.py").write_text(LAST_RANK_SAVES)
    command = [sys.executable, "-m", "zerocore", "--num_gpus", "2", str(script)]
    environment = os.environ | {"ZEROCORE_ACCELERATOR": "cpu", "PYTHONPATH": os.getcwd()}
    run = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert run.returncode == 0 and "complete" in run.stdout, run.stderr
    assert "warning" not in run.stderr and "Traceback" not in run.stderr
