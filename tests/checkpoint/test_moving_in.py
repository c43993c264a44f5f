"""Checkpoints that others wrote: DeepSpeed 0.20.3, and the first release of zerocore."""

import json
import os
import shutil

import pytest
import torch

import zerocore
from tests.checkpoint.runs import assert_same
from tests.checkpoint.write_with_deepspeed import CASES, DATA, SAVED_AFTER, STEPS, start, train
from zerocore.checkpoint.export import get_fp32_state_dict_from_zero_checkpoint
from zerocore.cli.main import main
from zerocore.errors import CheckpointError

MODEL_FILE = "global_step3/mp_rank_00_model_states.pt"


def check_sequel(folder, case):
    """Training goes on with the losses that DeepSpeed had after it saved."""
    sequel = json.loads((DATA / f"deepspeed_{case}" / "sequel.json").read_text())
    engine = start(zerocore.initialize, case, seed=1)
    _, client_state = engine.load_checkpoint(folder)
    assert (engine.global_steps, engine.global_samples) == (SAVED_AFTER, 36)
    assert (client_state["epoch"], client_state["seen"].tolist()) == (4, [0, 1, 2])
    tolerance = 2e-3 if "16" in case else 1e-5
    assert train(engine, STEPS) == pytest.approx(sequel["losses"], rel=tolerance)
    assert engine.optimizer.loss_scale == sequel["loss_scale"]
    engine.destroy()


@pytest.mark.parametrize("case", CASES)
def test_training_goes_on_after_convert(ranks, tmp_path, case):
    assert main(["convert", str(DATA / f"deepspeed_{case}"), str(tmp_path)]) == 0
    ranks(2 if "16" in case else 3).run(check_sequel, tmp_path, case)


@pytest.mark.parametrize("size", [1, 2])
def test_a_version_1_checkpoint_still_loads(ranks, size):
    """Never write data/version1 again: it stands for the checkpoints that users have."""
    ranks(size).run(check_sequel, DATA / "version1", "stage1")


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(DATA / "deepspeed_stage1", tmp_path / "copy")


def test_load_says_what_to_run(ranks, copy):
    def load():
        engine = start(zerocore.initialize, "stage1")
        with pytest.raises(CheckpointError, match="written by DeepSpeed") as caught:
            engine.load_checkpoint(copy)
        engine.destroy()
        return str(caught.value)

    assert main(ranks(2).run(load)[0].rpartition("zerocore ")[2].split()) == 0
    ranks(2).run(check_sequel, copy, "stage1")
    assert_same(
        get_fp32_state_dict_from_zero_checkpoint(copy),
        dict(torch.load(copy / MODEL_FILE)["module"]),
    )


def test_stage_0_gives_its_weights(copy, tmp_path, capsys):
    content = torch.load(copy / MODEL_FILE) | {"ds_config": {}, "param_shapes": None}
    torch.save(content, copy / MODEL_FILE)
    assert main(["convert", str(copy), str(tmp_path / "out")]) == 0
    assert "optimizer state is left behind" in capsys.readouterr().err
    assert_same(get_fp32_state_dict_from_zero_checkpoint(tmp_path / "out"), dict(content["module"]))


class Calls:
    def __init__(self, function, path):
        self.call = function, (str(path),)

    def __reduce__(self):
        return self.call


def test_no_pickled_code_runs(ranks, copy, tmp_path, capsys):
    content, witness = torch.load(copy / MODEL_FILE), tmp_path / "witness"
    witness.mkdir()
    torch.save(content | {"hook": [Calls(shutil.rmtree, witness)]}, copy / MODEL_FILE)
    assert main(["convert", str(copy), str(tmp_path / "out")]) == 0
    assert "client_state['hook'] is left behind" in capsys.readouterr().err
    ranks(1).run(check_sequel, tmp_path / "out", "stage1")

    torch.save(content | {"hook": Calls(os.rmdir, witness)}, copy / MODEL_FILE)
    assert main(["convert", str(copy), str(tmp_path / "out")]) == 2
    assert "cannot be read without running their code" in capsys.readouterr().err
    assert witness.exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tag: next(tag.glob("zero_pp_rank_1*")).unlink(), "optim_states.pt is missing"),
        (lambda tag: os.truncate(next(tag.glob("mp_rank*")), 900), "model_states.pt is damaged"),
        (lambda tag: (tag / "mp_rank_01_model_states.pt").touch(), "Only data-parallel"),
        (lambda tag: torch.save({}, next(tag.glob("mp_rank*"))), "not laid out"),
    ],
)
def test_what_cannot_be_converted(copy, tmp_path, capsys, spoil, message):
    spoil(copy / "global_step3")
    assert main(["convert", str(copy), str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))
