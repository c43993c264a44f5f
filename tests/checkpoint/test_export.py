"""`zerocore export`, the zero_to_fp32 functions, and the format itself."""

import json
import runpy

import pytest
import safetensors.torch
import torch
import xxhash

from tests.checkpoint.runs import (
    BF16,
    Zoo,
    assert_same,
    files_in,
    save_trained,
)
from tests.parity import adamw, config_for, engine_for, full_weights
from zerocore.checkpoint import export
from zerocore.cli.main import main
from zerocore.errors import CheckpointError


@pytest.fixture
def saved(ranks, tmp_path):
    """A checkpoint's folder, and the float32 value of each parameter."""
    state = ranks(2).run(save_trained, tmp_path / "saved", config_for(3, **BF16))[0]
    names = [name for name, _ in Zoo().named_parameters()]
    return tmp_path / "saved", {n: state.get(n, state.get((n, "master"))) for n in names}


def test_from_pretrained_reads_an_export(ranks, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )

    def save():
        model = transformers.LlamaForCausalLM(config)
        with engine_for(model, config_for(3, **BF16), adamw) as engine:
            tokens = torch.arange(12).view(2, 6)
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
            engine.save_checkpoint(tmp_path / "saved")
            return {name: weight.cpu() for name, weight in full_weights(model).items()}

    weights, out = ranks(1).run(save)[0], tmp_path / "out"
    assert main(["export", str(tmp_path / "saved"), str(out)]) == 0  # For the next to replace.
    flags = ["--dtype", "bfloat16", "--max_shard_size", "3KB"]
    assert main(["export", str(tmp_path / "saved"), str(out), *flags]) == 0
    assert "100%" in capsys.readouterr().err
    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert not (out / "model.safetensors").exists()

    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(dict(model.named_parameters()), {n: w.bfloat16() for n, w in weights.items()})


def test_state_dict_and_model(saved):
    folder, weights = saved
    state = export.get_fp32_state_dict_from_zero_checkpoint(folder)
    assert state.keys() == {*weights, "head.weight", "counter.mean"}
    assert_same({name: state[name] for name in weights}, weights)
    assert state["head.weight"] is state["stem.weight"]

    lazy = export.get_fp32_state_dict_from_zero_checkpoint(folder, "global_step3", True, True)
    assert_same(
        {name: value.contiguous() for name, value in lazy.items()},
        {name: value for name, value in state.items() if "blocks.1" not in name},
    )
    model = export.load_state_dict_from_zero_checkpoint(Zoo(), folder / "global_step3")
    assert_same(dict(model.named_parameters()), weights)


def test_files_under_deepspeeds_names(saved, tmp_path, monkeypatch):
    (folder, _), out = saved, tmp_path / "out"
    expected = export.get_fp32_state_dict_from_zero_checkpoint(folder)
    export.convert_zero_checkpoint_to_fp32_state_dict(folder, out, max_shard_size=500)
    places = json.loads((out / "pytorch_model.bin.index.json").read_text())["weight_map"]
    assert_same({name: torch.load(out / file)[name] for name, file in places.items()}, expected)

    monkeypatch.setattr("sys.argv", ["", str(folder), str(out), "--safe_serialization"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(folder / "zero_to_fp32.py")
    del expected["head.weight"]
    assert_same(safetensors.torch.load_file(out / "model.safetensors"), expected)


def test_a_failed_export_leaves_the_last_one(saved, tmp_path, capsys):
    (folder, _), out = saved, tmp_path / "out"
    (path,) = export.export(folder, out)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match="no shard size"):
        export.export(folder, out, max_shard_size="large")
    next(folder.rglob("rank00001*")).unlink()
    for source, target, message in [
        (folder, out, "is missing"),
        (out, out, "has no `latest` file"),
        (folder, path, "File exists"),
    ]:
        assert main(["export", str(source), str(target), "--dtype", "fp16"]) == 2
        assert message in capsys.readouterr().err
    assert files_in(out) == [path.name] and path.read_bytes() == before


def test_the_format_can_be_read_from_its_description(saved):
    """With json, xxhash and safetensors alone, as docs/checkpoints.md says."""
    folder, weights = saved
    tag = folder / (folder / "latest").read_text()
    manifest = json.loads((tag / "manifest.json").read_text())
    data = tag / manifest["generation"]
    files = {name: safetensors.torch.load_file(data / name) for name in manifest["files"]}
    (record,) = (each for each in manifest["records"] if each["name"] == "blocks.0.up.weight")
    parts = []
    for start, stop, file, offset, checksum in record["arrays"]["value"]["chunks"]:
        parts.append(files[file][f"parameter/{record['name']}/value/{start}"])
        stored = (data / file).read_bytes()[offset : offset + 4 * (stop - start)]
        assert xxhash.xxh3_64_hexdigest(stored) == checksum
    assert len(parts) == 2
    assert_same(torch.cat(parts).view(record["shape"]), weights[record["name"]])
