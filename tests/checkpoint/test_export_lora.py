"""`zerocore export` of Trainer's folders and of LoRA runs, judged by PEFT and transformers."""

import json
import shutil

import pytest
import torch

from tests.parity import adamw, config_for, engine_for
from zerocore.cli.main import main

pytestmark = pytest.mark.frameworks
TOKENS = torch.arange(12).view(2, 6)


@pytest.fixture
def base(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def fine_tune(base, folder, lora, exclude_frozen=True, vocabulary=None):
    """The logits after a few steps, which are saved as Trainer would."""
    import peft
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    if lora is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **lora))
    with engine_for(model, config_for(3), adamw) as engine:
        for step in (9, 10):
            engine.backward(engine(TOKENS, labels=TOKENS).loss)
            engine.step()
            save_dir = folder / f"checkpoint-{step}"
            engine.save_checkpoint(save_dir, exclude_frozen_parameters=exclude_frozen)
        with torch.no_grad():
            return engine(TOKENS).logits.cpu()


def logits_of(folder, adapter=None):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    return model(TOKENS).logits.detach()


def export(*arguments):
    return main(["export", *map(str, arguments)])


def test_trainers_folder_gives_its_last_whole_checkpoint_and_tokenizer(ranks, base, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    expected = ranks(2).run(fine_tune, base, run, None)[0]
    (run / "checkpoint-11").mkdir()  # Killed before the engine saved.
    for name in ("tokenizer.json", "chat_template.jinja", "training_args.bin"):
        (run / "checkpoint-10" / name).write_text("saved")
    assert export(run, out) == 0
    torch.testing.assert_close(logits_of(out), expected)
    names = {"tokenizer.json", "chat_template.jinja", "config.json", "model.safetensors"}
    assert {path.name for path in out.iterdir()} == names

    (out / "chat_template.jinja").write_text("edited")
    assert export(run, out, "--tag", "global_step1") == 0
    assert not torch.allclose(logits_of(out), expected)
    assert export(run, out) == 0
    assert (out / "chat_template.jinja").read_text() == "edited"
    assert export(run, out, "--merge") != 0


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["v_proj"], "use_dora": True, "trainable_token_indices": [1, 2]},
    ],
)
def test_a_lora_run_gives_an_adapter_or_a_merged_model(ranks, base, tmp_path, lora):
    expected = ranks(2).run(fine_tune, base, tmp_path / "run", lora)[0]
    assert not torch.allclose(logits_of(base), expected, atol=1e-3)
    assert export(tmp_path / "run", tmp_path / "adapter") == 0
    torch.testing.assert_close(logits_of(base, tmp_path / "adapter"), expected)
    assert export(tmp_path / "run", tmp_path / "merged", "--merge") == 0
    torch.testing.assert_close(logits_of(tmp_path / "merged"), expected)


def test_merging_names_a_base_that_has_moved_or_does_not_fit(ranks, base, tmp_path, capsys):
    lora, out = {"target_modules": ["q_proj"]}, tmp_path / "out"
    expected = ranks(2).run(fine_tune, base, tmp_path / "run", lora)[0]
    ranks(2).run(fine_tune, base, tmp_path / "grown", lora, vocabulary=60)
    whole = ranks(2).run(fine_tune, base, tmp_path / "whole", lora, False, 60)[0]
    assert export(tmp_path / "grown", out, "--merge") != 0
    assert "lm_head.weight in the shape that was trained" in capsys.readouterr().err

    moved = shutil.move(base, tmp_path / "moved")
    assert export(tmp_path / "run", out, "--merge") != 0
    assert "--base" in capsys.readouterr().err
    assert export(tmp_path / "run", out, "--merge", "--base", moved) == 0
    torch.testing.assert_close(logits_of(out), expected)
    assert export(tmp_path / "whole", out, "--merge") == 0  # It has the frozen weights itself.
    torch.testing.assert_close(logits_of(out), whole)
    assert json.loads((out / "config.json").read_text())["vocab_size"] == 60
