"""Hugging Face's Trainer, unpatched, against the same script under DDP."""

import functools

import pytest
import torch
from safetensors.torch import load_file

from tests.compat.configs import CONFIGS, assert_same, auto_config, each_config

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module")
def under_ddp(clients, llama):
    return functools.cache(lambda **changes: clients("trainer.train", llama, None, **changes))


@each_config()
def test_training_evaluation_and_generation(clients, llama, under_ddp, config):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    expected = under_ddp(**evaluating)
    assert min(expected[0]["grad_norm"]) > 0.5, "clipping must matter"
    assert len(expected[0]["loss"]) == 4 and len(expected[0]["eval_loss"]) == 3
    assert_same(clients("trainer.train", llama, config, **evaluating), expected)


@each_config("stage 2", "stage 3, backend", "stage 3, offload")
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing(clients, llama, under_ddp, config, reentrant):
    changes = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    assert_same(clients("trainer.train", llama, config, **changes), under_ddp())


@each_config("stage 2", "stage 3", "stage 3, backend")
def test_lora(clients, llama, under_ddp, config):
    changes = {"lora": True, "gradient_checkpointing": True}
    assert_same(clients("trainer.train", llama, config, **changes), under_ddp(**changes))


@each_config("stage 3", "stage 3, backend")
def test_evaluating_without_training(clients, llama, config):
    expected = clients("trainer.evaluate", llama, None)
    assert_same(clients("trainer.evaluate", llama, config), expected)


@each_config("stage 2", "stage 3, backend")
def test_a_second_train_goes_on_with_the_optimizers_state(clients, llama, config):
    evaluates_first = config["zero_optimization"]["stage"] == 3  # Trainer refuses it otherwise.
    expected = clients("trainer.train_twice", llama, None, evaluates_first=False)
    assert_same(clients("trainer.train_twice", llama, config, evaluates_first), expected)


def test_optimizer_and_schedule_from_a_config_full_of_auto(clients, llama, under_ddp):
    optimizer = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
    schedule = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
    config = auto_config(3, offload=True, optimizer={"type": "AdamW", "params": optimizer})
    # The config's optimizer decays every parameter, and Trainer's own does not.
    changes = {"weight_decay": 0, "lr_scheduler_type": "constant"}
    assert_same(clients("trainer.train", llama, config, **changes), under_ddp(**changes))

    config["scheduler"] = {"type": "WarmupLR", "params": schedule}
    result, _ = clients("trainer.train", llama, config, warmup_steps=4)
    # The engine has stepped the schedule by the time Trainer reads it.
    assert result["learning_rate"] == pytest.approx([0, 0.005, 0.007925, 0.01], abs=1e-6)


@each_config("stage 2", "stage 3, offload")
def test_bf16_stays_near_fp32(clients, llama, under_ddp, config):
    (result, _), (expected, _) = clients("trainer.train", llama, config, bf16=True), under_ddp()
    assert result["loss"] != expected["loss"]
    assert result["loss"] == pytest.approx(expected["loss"], rel=0.02)
    assert result["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.05)


@each_config("stage 1", "stage 2, offload", "stage 3")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_save_model_and_resume(clients, llama, under_ddp, tmp_path, config, lora):
    saving = {"lora": lora, "output_dir": tmp_path, "save_strategy": "steps", "save_steps": 2}
    first = clients("trainer.train", llama, config, save_to=tmp_path / "model", **saving)
    expected = under_ddp(lora=lora, save_to=llama.with_name(f"saved-lora-{lora}"))
    for mine, theirs in zip(first, expected, strict=True):
        saved = mine.pop("saved")
        assert_same({name: saved[name] for name in theirs["saved"]}, theirs["saved"])

    resumed = clients("trainer.train", llama, config, resume=tmp_path / "checkpoint-2", **saving)
    assert_same(resumed, first)


@each_config("stage 2", "stage 3", "stage 3, offload")
def test_load_best_model_at_end(clients, llama, under_ddp, tmp_path, config):
    changes = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    # Calling the highest loss of the training rows the best makes an early step the best.
    changes |= {"load_best_model_at_end": True, "greater_is_better": True, "seen_rows": True}
    expected = under_ddp(output_dir=llama.with_name("best"), **changes)
    assert expected[0]["best_step"] == 2
    assert expected[0]["final_loss"] == pytest.approx(expected[0]["eval_loss"][0])
    assert_same(clients("trainer.train", llama, config, output_dir=tmp_path, **changes), expected)


@each_config("stage 3", "stage 3, backend")
def test_ignore_mismatched_sizes(clients, llama, config):
    load = functools.partial(clients, "trainer.load_with_other_sizes", llama)
    for message in load(config):
        assert "size mismatch for model.embed_tokens.weight" in message

    expected, _ = load(None, ignore_mismatched_sizes=True)
    mine, other = load(config, ignore_mismatched_sizes=True)
    assert_same(mine, other)
    new, drawn = (each.pop("model.embed_tokens.weight") for each in (mine, expected))
    assert_same(mine, expected)
    assert new.shape == (40, 16) and not new[0].any()  # The padding token's row.
    assert new.std().item() == pytest.approx(drawn.std().item(), rel=0.2)


def test_resizing_tied_embeddings_at_stage_3(clients, llama):
    (original, _), _ = clients("trainer.resize_embeddings", llama, None)
    (start, end), other = clients("trainer.resize_embeddings", llama, CONFIGS["stage 3"])
    assert start.shape == (40, 16) and torch.equal(start[:32], original[:32])
    assert (start[32:] != end[32:]).all()
    assert_same((start, end), other)


def test_from_pretrained_never_holds_the_whole_model_at_stage_3(clients, tmp_path):
    clients("common.save_llama", tmp_path, hidden_size=512, layers=8)
    size = (tmp_path / "model.safetensors").stat().st_size
    peaks = clients("trainer.memory_of_loading", tmp_path, CONFIGS["stage 3, backend"])
    assert max(peaks) < 0.75 * size  # Half of it is this rank's share.


@pytest.mark.parametrize(("stage", "regions"), [(3, False), (3, True), (2, False)])
def test_torch_compile(clients, llama, stage, regions):
    """With regions accelerate compiles the modules itself. Otherwise it calls engine.compile."""
    changes = {"lora": stage == 3, "gradient_checkpointing": True}
    expected = clients("compiled.train", llama, None, **changes)
    actual = clients("compiled.train", llama, auto_config(stage), regions, **changes)
    assert_same([result for result, _ in actual], [result for result, _ in expected])
    for _, graphs in actual:  # With regions the modules outside the blocks have graphs too.
        assert graphs == 1 or (regions and graphs > 1), graphs


@pytest.mark.parametrize(("stage", "lora"), [(2, False), (2, True), (3, False)])
def test_a_model_saved_under_zenflow_has_every_step(clients, llama, tmp_path, stage, lora):
    config = auto_config(stage, offload=True)
    config["zero_optimization"]["zenflow"] = {"update_interval": 3, "overlap_step": True}
    clients("trainer.save_with_zenflow", llama, config, tmp_path, lora)
    saved = {file.parent.name: load_file(file) for file in tmp_path.glob("*/*.safetensors")}
    for name in ("trainer", "alone"):
        torch.testing.assert_close(saved[name], saved["flushed"], rtol=0, atol=0)
