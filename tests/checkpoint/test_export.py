"""`zerocore export`, the zero_to_fp32 functions, and the format itself."""

import fcntl
import json
import os
import resource
import runpy
import threading

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import xxhash

from tests.checkpoint.mounts import DISK, mounted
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


@pytest.mark.parametrize("mount", [DISK, ("lock",)])
@pytest.mark.parametrize("max_shard_size", [500, None])
def test_all_ranks_export_to_one_folder(ranks, saved, tmp_path, mount, max_shard_size):
    (folder, _), out = saved, tmp_path / "out"

    def run():
        expected = export.get_fp32_state_dict_from_zero_checkpoint(folder)
        for _ in range(5):
            dist.barrier()
            with mounted(out, mount):
                export.convert_zero_checkpoint_to_fp32_state_dict(folder, out, max_shard_size)
            found = {k: v for path in out.glob("*.bin") for k, v in torch.load(path).items()}
            assert_same(found, expected)

    ranks(3).run(run)
    assert not list(out.glob(".*"))


def test_a_writer_that_waited_for_the_same_export_does_not_repeat_it(saved, tmp_path, monkeypatch):
    (folder, _), out = saved, tmp_path / "out"
    is_waiting, flock, second_wrote = threading.Event(), fcntl.flock, []
    second = threading.Thread(
        target=lambda: export.export(folder, out, progress=lambda *_: second_wrote.append(True))
    )

    def start_second(written, total):
        if not is_waiting.is_set():
            monkeypatch.setattr(fcntl, "flock", lambda *args: (is_waiting.set(), flock(*args)))
            second.start()
            is_waiting.wait()

    export.export(folder, out, progress=start_second)
    second.join()
    assert not second_wrote and files_in(out) == ["model.safetensors"]


def test_the_next_export_deletes_what_a_killed_one_left(fresh_ranks, saved, tmp_path):
    (folder, _), out = saved, tmp_path / "out"
    pool = fresh_ranks(1)
    pool.outcomes(export.export, folder, out, progress=lambda *_: os.kill(os.getpid(), 9))
    pool.processes[0].join()
    assert len(files_in(out)) == 2 and not (out / "model.safetensors").exists()
    export.export(folder, out)
    assert os.listdir(out) == ["model.safetensors"]


@pytest.mark.parametrize("writer", ["safetensors", "pickle", "save_16bit_model"])
def test_another_model_in_the_folder_does_not_load(ranks, tmp_path, writer):
    transformers = pytest.importorskip("transformers")
    out = tmp_path / "out"

    def llama(width):
        sizes = {"hidden_size": width, "intermediate_size": 24, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        return transformers.LlamaForCausalLM(config)

    def save():
        with engine_for(model := llama(16), config_for(2), adamw) as engine:
            engine.save_checkpoint(tmp_path / "saved")
            if writer == "save_16bit_model":
                engine.save_16bit_model(out)
            return {name: weight.cpu() for name, weight in full_weights(model).items()}

    llama(16 if writer == "save_16bit_model" else 8).save_pretrained(out)
    old = (out / "model.safetensors").read_bytes()
    weights = ranks(1).run(save)[0]
    if writer != "save_16bit_model":
        export.export(tmp_path / "saved", out, None, None, "3KB", False, writer == "safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert_same(dict(model.named_parameters()), weights)
    if writer != "safetensors":
        assert (out / "model.safetensors.old").read_bytes() == old

    (out / "adapter_config.json").touch()
    with pytest.raises(CheckpointError, match=r"adapter_config\.json with the new model"):
        export.export(tmp_path / "saved", out)
    assert export.export((tmp_path / "saved").rename(out / "saved"), out)


@pytest.mark.parametrize("writer", ["export", "save_16bit_model"])
def test_a_disk_that_takes_no_more_of_a_pickle_is_named(ranks, tmp_path, writer):
    out = tmp_path / "out"

    def run():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with engine_for(torch.nn.Linear(300, 300), config_for(2), adamw) as engine:
            engine.save_checkpoint(tmp_path)
            write = {
                "export": lambda: export.convert_zero_checkpoint_to_fp32_state_dict(tmp_path, out),
                "save_16bit_model": lambda: engine.save_16bit_model(out),
            }[writer]
            write()
            before = (out / "pytorch_model.bin").read_bytes()
            for size in (100, 100_000, len(before) - 10):
                resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
                try:
                    with pytest.raises((CheckpointError, OSError), match=f"too large: '{out}/"):
                        write()
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
                assert (out / "pytorch_model.bin").read_bytes() == before

    ranks(1).run(run)
    assert os.listdir(out) == ["pytorch_model.bin"]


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
