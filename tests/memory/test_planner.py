"""The planner, against real ranks and against its own verdicts."""

import json
import textwrap
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.memory import PLACEMENTS, ConvNet, compare, config_for, gpt, measure
from tests.parity import gpu_collectives
from zerocore.cli.main import main as run_command
from zerocore.errors import UsageError
from zerocore.memory import plan
from zerocore.memory.buffers import play_window
from zerocore.zero.layout import PAGE

IMAGES = {"images": (3, 16, 16), "labels": ()}


class Wide(nn.Module):
    """Mostly weights, so that a small error in the engine's buffers shows."""

    def __init__(self, width=64, depth=5):
        super().__init__()
        self.embedding = nn.Embedding(300, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(depth)
        )

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = x + block(x)
        return (x @ self.embedding.weight.T).float().square().mean()


class LargeHead(Wide):
    """Its first bucket in backward is much larger than the next."""

    def __init__(self):
        super().__init__(depth=2)
        self.head = nn.Linear(64, 3000, bias=False)

    def forward(self, input_ids):
        return self.head(self.blocks[1](self.blocks[0](self.embedding(input_ids)))).square().mean()


def wide_plan(config=None, tokens=64, **options):
    return plan(Wide, {"input_ids": tokens}, config, **{"device": "cpu", **options})


def assert_close(sizes, tolerance):
    for place in ("device", "host"):
        predicted, measured = sizes[place]
        assert predicted == pytest.approx(measured, rel=tolerance, abs=1024), place


def with_small_buckets(config):
    config["zero_optimization"] |= {
        "reduce_bucket_size": 40_000,
        "stage3_param_persistence_threshold": 100,
    }
    return config


@pytest.mark.parametrize(("stage", "offloads"), PLACEMENTS)
def test_prediction_matches_the_engine(ranks, stage, offloads):
    for checkpointing, bf16, accumulate in [(False, False, 1), (True, True, 3)]:
        config = with_small_buckets(config_for(2, stage, offloads, checkpointing, bf16, accumulate))
        assert_close(compare(ranks(2), Wide, {"input_ids": (8,)}, config), 0.05)


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        (1, {}),
        (3, {"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}),
        (2, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    ],
)
def test_prediction_with_other_settings(ranks, size, changes):
    config = with_small_buckets(config_for(2, 3, 0, False)) | changes
    assert_close(compare(ranks(size), Wide, {"input_ids": (8,)}, config), 0.05)


@pytest.mark.parametrize("stage", [1, 3])
def test_prediction_where_gradients_are_large_enough_to_pack_at_once(ranks, stage):
    config = config_for(2, stage, 1, False)
    config["zero_optimization"] |= {
        "reduce_bucket_size": 300_000,
        "stage3_param_persistence_threshold": 1000,
    }
    assert_close(compare(ranks(2), partial(Wide, 128), {"input_ids": (8,)}, config), 0.05)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_prediction_when_a_large_bucket_is_offloaded_behind_a_small_one(ranks, stage):
    config = with_small_buckets(config_for(2, stage, 1, False))
    assert_close(compare(ranks(2), LargeHead, {"input_ids": (2,)}, config), 0.01)


@pytest.mark.parametrize(("stage", "accumulate"), [(1, 3), (2, 1), (3, 1)])
def test_prediction_with_the_collectives_of_gpu_ranks(ranks, monkeypatch, stage, accumulate):
    config = with_small_buckets(config_for(2, stage, 0, False, accumulate=accumulate))
    inputs = {"input_ids": (8,)}

    def measure_as_on_a_gpu():
        with gpu_collectives():
            return measure(Wide, inputs, config)["device"]

    def play_as_on_a_gpu(marks, state, *rest):
        return play_window(marks, replace(state, on_gpu=True), *rest)

    monkeypatch.setattr("zerocore.memory.job.play_window", play_as_on_a_gpu)
    predicted = plan(Wide, inputs, config, ranks=2, ranks_per_host=1, device="cpu").device.total
    assert predicted == pytest.approx(max(ranks(2).run(measure_as_on_a_gpu)), rel=0.02)


def test_prediction_with_split_masters(ranks):
    config = with_small_buckets(config_for(2, 3, 0, False, bf16=True))
    sizes = compare(ranks(2), Wide, {"input_ids": (8,)}, config)
    assert_close(sizes, 0.02)


def test_prediction_for_a_convolutional_net(ranks):
    assert_close(compare(ranks(2), partial(ConvNet, 8), IMAGES, config_for(8, 2, 1, True)), 0.05)


def test_prediction_for_a_gpt(ranks):
    pytest.importorskip("transformers")
    inputs = {"input_ids": (64,), "labels": (64,)}
    sizes = compare(ranks(1), partial(gpt, 32, 2, 200), inputs, config_for(2, 3, 2, False))
    assert_close(sizes, 0.1)


def test_checkpointing_halves_the_measured_activations(ranks):
    off, on = (
        ranks(2).run(measure, Wide, {"input_ids": (256,)}, config_for(2, 3, 0, each))[0]
        for each in (False, True)
    )
    assert on["activations"] < off["activations"] / 2
    assert on["device"] < off["device"] - off["activations"] / 2


def test_cpu_checkpointing_moves_the_saved_inputs_to_the_host():
    on_device = wide_plan({"activation_checkpointing": {"enabled": True}})
    on_host = wide_plan({"activation_checkpointing": {"cpu_checkpointing": True}})
    saved = 5 * 64 * 64 * 4
    assert (on_device.host.activations, on_host.host.activations) == (0, saved)
    assert on_device.activations_after_forward - on_host.activations_after_forward == saved


def test_a_gpu_holds_no_attention_scores():
    def layer():
        return nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)

    scores = 4 * 1024 * 1024 * 4
    on_gpu, on_cpu = (plan(layer, [(1024, 32)], device=kind) for kind in ("gpu", "cpu"))
    assert on_gpu.activations_after_forward < scores / 4
    assert on_cpu.activations_after_forward > 2 * scores


def test_the_largest_micro_batch_fits_and_the_next_does_not():
    result = wide_plan(device_memory="20MiB")
    assert result.fits and not result.remedies and result.largest_micro_batch > 10
    for more, fits in [(0, True), (1, False)]:
        size = result.largest_micro_batch + more
        assert (wide_plan(micro_batch=size).device.total <= 20 * 2**20) is fits


@pytest.mark.parametrize(
    ("memory", "first"),
    [
        ("6.0MiB", {"zero_optimization.stage": 1}),
        ("2.5MiB", {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4}),
        ("1.0MiB", {"zero_optimization.offload_optimizer.device": "cpu"}),
    ],
)
def test_each_remedy_fits_and_keeps_the_global_batch(memory, first):
    given = {"train_batch_size": 16, "scheduler": {"type": "WarmupLR"}}
    given = with_small_buckets({**given, "zero_optimization": {}})
    result = wide_plan(given, ranks=4, device_memory=memory)
    assert result.fits is False
    assert first.items() <= result.remedies[0].changes.items()
    assert result.config == result.remedies[0].config
    for remedy in result.remedies[:2]:
        assert wide_plan(remedy.config, ranks=4).device.total <= result.usable_device_memory
        assert remedy.config["train_batch_size"] == 16 and "scheduler" in remedy.config


@pytest.mark.parametrize(("optimizer", "is_offered"), [("AdamW", True), ("Lamb", False)])
def test_8_bit_state_is_a_remedy_for_adam(optimizer, is_offered):
    given = with_small_buckets({"optimizer": {"type": optimizer}, "zero_optimization": {}})
    memory = int(0.8 * wide_plan(given, tokens=8).device.total)
    first = wide_plan(given, tokens=8, device_memory=memory).remedies[0]
    assert (first.changes == {"data_types.optimizer_state_dtype": "int8"}) is is_offered
    after = wide_plan(first.config, tokens=8)
    assert after.device == first.peak.device and ("8-bit moments" in after.job) is is_offered


def test_remedies_respect_the_host_and_there_may_be_none():
    assert wide_plan(tokens=8, device_memory="2.2MiB").remedies
    result = wide_plan(tokens=8, device_memory="2.2MiB", host_memory="1MiB")
    assert (result.fits, result.remedies, result.config) == (False, [], None)
    assert "No change to the config makes it fit" in str(result)


def test_a_model_that_cannot_be_traced_gets_model_state_and_the_reason():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    result = plan(lambda: Branching(256, 256, bias=False), [256], device_memory="1GiB")
    assert result.device.to_dict() == {
        **dict.fromkeys(("weights", "gradients"), 2**18),
        "optimizer": 2**19,
        "buffers": 0,
        "activations": 0,
        "total": 2**20,
    }
    assert result.fits is None
    assert "test_planner.py" in result.trace_error and "values in a tensor" in result.trace_error
    assert plan(Branching(256, 256), device_memory="0.5MiB").fits is False


def test_no_weight_is_allocated_and_a_given_model_is_left_alone():
    assert plan(lambda: Wide(8192, 40), [16], ranks=8).device.weights > 80 * 2**30
    model = Wide().eval()
    model.embedding.requires_grad_(False)
    before = [parameter.clone() for parameter in model.parameters()]
    result = plan(model, {"input_ids": torch.ones(7, 16).long()}, {"bf16": {"enabled": True}})
    trained = sum(p.numel() for p in model.blocks.parameters())
    assert result.device.optimizer == 12 * (trained + -trained % PAGE)  # One bucket, padded.
    torch.testing.assert_close(list(model.parameters()), before)
    assert not model.training and not model._forward_hooks


def test_layer_drop_and_grouped_experts_are_traced():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(2, 64, 64))

        def forward(self, x):
            if torch.rand([]) < 0.5:
                return x
            ends = torch.tensor([32, 64], dtype=torch.int32)
            return torch._grouped_mm(x.flatten(0, 1), self.weight, ends).square()

    result = plan(Experts, [(64, 64)])
    assert result.trace_error is None and result.activations_after_forward >= 2 * 64 * 64 * 4


def test_a_hugging_face_folder(tmp_path):
    pytest.importorskip("transformers")
    sizes = {"vocab_size": 1000, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1}
    results = []
    for tied in (True, False):
        config = {"model_type": "t5", "decoder_start_token_id": 0, "tie_word_embeddings": tied}
        (tmp_path / "config.json").write_text(json.dumps(config | sizes))
        results.append(plan(tmp_path, [] if tied else ["input_ids=9", "labels=5"]))
    assert results[1].trace_error is None
    assert results[1].device.weights - results[0].device.weights == 1000 * 16 * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": ["ids=3x"]}, "input ids=3x cannot be read"),
        ({"inputs": ["3:float31"]}, "cannot be read"),
        ({"device_memory": "16"}, "with its unit"),
        ({"device_memory": "plenty"}, "not a memory size"),
        ({"host_memory": "1GiB"}, "needs the device's memory"),
        ({"ranks": 0}, "1 or more ranks"),
        ({"micro_batch": 0}, "micro-batch is 0"),
        ({"device": "tpu"}, 'Use "gpu" or "cpu"'),
        ({"model": "no_such_module:build"}, "cannot be imported"),
        ({"model": dict}, "gives a dict"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(UsageError, match=message):
        plan(**{"model": Wide, **arguments})


def test_the_command_prints_and_writes_a_config(tmp_path, capsys):
    (tmp_path / "planned_model.py").write_text(
        textwrap.dedent("""
            from torch import nn

            def build():
                print("noise")
                return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in "ab"))
        """)
    )
    command = ["plan", f"{tmp_path}/planned_model.py:build", "--input", "1024x8", "--device", "cpu"]
    command += ["--device-memory", "1MiB"]
    assert run_command([*command, "--micro-batch", "16"]) == 1
    text = capsys.readouterr().out
    assert all(part in text for part in ("activations", "It does not fit", "CUDA context"))

    written = tmp_path / "fits.json"
    assert run_command([*command, "--micro-batch", "16", "--write-config", str(written)]) == 0
    capsys.readouterr()
    assert run_command([*command, "--config", str(written), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["fits"] and 2**19 < result["device"]["total"] <= 2**20


class LargeEmbedding(Wide):
    """Its peak is at the end of backward, when the embedding's gradient is reduced."""

    def __init__(self):
        super().__init__(depth=1)
        self.embedding = nn.Embedding(4000, 64)

    def forward(self, input_ids):
        return self.blocks[0](self.embedding(input_ids)).square().mean()


@pytest.mark.parametrize("stage", [1, 3])
def test_the_last_gradient_is_counted_once(ranks, stage):
    config = with_small_buckets(config_for(2, stage, 0, False, False, 1))
    assert_close(compare(ranks(2), LargeEmbedding, {"input_ids": (8,)}, config), 0.02)
