import contextlib
import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from zerocore.config import load_config
from zerocore.config.survey import sections
from zerocore.errors import ConfigError


def zero(**settings):
    return {"zero_optimization": settings}


def adam(**params):
    return {"optimizer": {"type": "Adam", "params": params}}


def zenflow(**settings):
    return zero(stage=2, offload_optimizer={"device": "cpu"}, zenflow=settings)


def test_defaults_are_deepspeeds():
    config = load_config({})
    assert (config.gradient_clipping, config.max_consecutive_skips) == (1.0, 50)
    assert (config.train_batch_size, config.optimizer, config.scheduler) == (None, None, None)
    assert config.fp16.model_dump(exclude_none=True) == {
        "enabled": False,
        "auto_cast": False,
        "loss_scale": 0,
        "initial_scale_power": 16,
        "loss_scale_window": 1000,
        "hysteresis": 2,
        "consecutive_hysteresis": False,
        "min_loss_scale": 1,
    }
    assert config.bf16.check_grad_overflow
    assert (config.zero_optimization.stage, config.zero_optimization.zenflow) == (0, None)
    with pytest.raises(ValidationError, match="frozen"):
        config.fp16.enabled = True


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        (zero(stage="2", reduce_bucket_size="2e8"), zero(stage=2, reduce_bucket_size=200000000)),
        (zero(stage=3.0, prefetch_bucket_size=9.6), zero(stage=3, stage3_prefetch_bucket_size=9)),
        (zero(stage="auto", overlap_comm=None, zero_hpz_partition_size=0), {}),
        ({"zero_optimization": False}, {}),
        ({"zero_optimization": True}, zero(stage=1)),
        ({"zero_optimization.stage": 3, **zero(stage=2)}, zero(stage=3)),
        (
            zero(stage=2, cpu_offload=True, cpu_offload_use_pin_memory=False),
            zero(
                stage=2,
                offload_optimizer={"device": "CPU", "pin_memory": False},
                offload_param={"pin_memory": False},
            ),
        ),
        (
            zero(stage3_gather_fp16_weights_on_model_save=True),
            zero(stage3_gather_16bit_weights_on_model_save=True),
        ),
        (zero(offload_param={"device": "none", "nvme_path": None}), {}),
        ({"bfloat16": {"enabled": "True"}}, {"bf16": {"enabled": True}}),
        ({"bfloat16": {"enabled": "auto"}, "bf16": {"enabled": 1}}, {"bf16": {"enabled": True}}),
        ({"steps_per_print": float("inf")}, {}),
        ({"communication_data_type": torch.half}, {"communication_data_type": "FP16"}),
        ({"optimizer": {}, "scheduler": None, "_comment": "x", "$schema": "y"}, {}),
        (
            {"optimizer": {"type": "ADAM", "params": {"lr": "1e-4", "eps": "auto", "fused": True}}},
            adam(lr=1e-4),
        ),
        (
            {"optimizer": {"type": "rmsprop", "params": {"lr": "0.1", "eps": "auto"}}},
            {"optimizer": {"type": "RMSprop", "params": {"lr": 0.1}}},
        ),
        (
            {
                "autotuning": {"enabled": "false", "fast": True},
                "tensor_parallel": {"autotp_size": 1},
                "sparse_attention": {},
                "compression_training": {"pruning": {"shared_parameters": {"enabled": False}}},
                **zero(zero_quantized_weights=False),
            },
            {},
        ),
    ],
)
def test_other_spellings_give_the_clean_result_in_silence(written, clean, capsys):
    assert load_config(written).model_dump_json() == load_config(clean).model_dump_json()
    assert capsys.readouterr().err == ""


def test_values_arrive_in_their_final_form():
    config = load_config(
        {
            "data_types": {"grad_accum_dtype": "bf16"},
            "optimizer": {"type": "adamw", "params": {"betas": ["0.8", 0.9], "lr": "auto"}},
            "scheduler": {"type": "warmupdecaylr", "params": {"total_num_steps": "auto"}},
            **zero(stage=3, reduce_bucket_size=1e6, cpu_offload_params=True),
        }
    )
    assert config.data_types.grad_accum_dtype == "bfloat16"
    assert (config.optimizer.type, config.optimizer.params) == ("AdamW", {"betas": (0.8, 0.9)})
    assert (config.scheduler.type, config.scheduler.params) == ("WarmupDecayLR", {})
    assert repr(config.zero_optimization.reduce_bucket_size) == "1000000"
    assert config.zero_optimization.offload_param.device == "cpu"


def test_a_function_in_the_config_dumps_alike_on_every_rank():
    first, second = (
        load_config({"scheduler": {"type": "LambdaLR", "params": {"lr_lambda": function}}})
        for function in (lambda step: 1, lambda step: 1)
    )
    assert first.model_dump(mode="json") == second.model_dump(mode="json")


@pytest.mark.parametrize(
    ("section", "enabled"),
    [
        ({"partition_activations": False, "number_checkpoints": 4}, False),
        ({"partition_activations": "true"}, True),
        ({"cpu_checkpointing": True}, True),
        ({"cpu_checkpointing": True, "enabled": False}, False),
    ],
)
def test_activation_checkpointing_switches_imply_enabled(section, enabled):
    config = load_config({"activation_checkpointing": section})
    assert config.activation_checkpointing.enabled is enabled


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (zero(stage=5), "zero_optimization.stage = 5: Use 0, 1, 2 or 3."),
        (zero(stage=True), "zero_optimization.stage = true: Use 0, 1, 2 or 3."),
        (zero(reduce_bucket_size="500MB"), 'reduce_bucket_size = "500MB": Use a size'),
        (zero(max_live_parameters=-1), "zero_optimization.max_live_parameters = -1: Use a size"),
        (zero(offload_param={"device": "gpu"}), 'device = "gpu": Use "none", "cpu" or "nvme".'),
        ({"train_batch_size": 2.5}, "train_batch_size = 2.5: Use a whole number, 1 or more."),
        ({"gradient_clipping": float("nan")}, "gradient_clipping = NaN: Use a number"),
        ({"fp16": True}, "fp16 = true: Use a section"),
        ({"bfloat16": {"enabled": "maybe"}}, 'bfloat16.enabled = "maybe": Use true or false.'),
        ('{"fp16": {\n"enabled": True,\n}}', "is read as text up to the end of its line"),
        ({"fp16": {"loss_scale_window": -1}}, "fp16.loss_scale_window = -1: Use a whole number"),
        ({"torch_autocast": {"dtype": "fp32"}}, 'dtype = "fp32": Use "fp16" or "bf16".'),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.type: It is needed"),
        (adam(betas=[0.9, 1]), "optimizer.params.betas = [0.9, 1]: Use two numbers"),
        (adam(max_grad_norm=1), "Set `gradient_clipping` instead"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Enable only one."),
        ({"bf16": {"enabled": False}, "bfloat16": {"enabled": True}}, "It contradicts bf16"),
        (zero(max_live_parameters=1, stage3_max_live_parameters=2), "It contradicts"),
        (zero(stage=1, cpu_offload=True, offload_optimizer={"device": "none"}), "It contradicts"),
        (zero(compute_grad_norm=False), "Set gradient_clipping to 0."),
        (zero(stage=2, zenflow={}), "ZenFlow needs stage 1, 2 or 3 with offload_optimizer"),
        (zenflow(topk_ratio=1), "zenflow.topk_ratio = 1: Use a number above 0, below 1."),
        (zenflow(select_strategy="Step", select_interval=2, update_interval=4), "at least"),
        (zenflow() | {"optimizer": {"type": "SGD"}}, 'ZenFlow needs "Adam" or "AdamW".'),
        (zero(stage=1, offload_optimizer={"device": "NVMe"}), "nvme_path"),
        (zero(zero_quantized_gradients=True), "Quantized communication is not supported"),
        ({"optimizer": {"type": "onebitadam"}}, "1-bit Adam"),
        ({"sparse_attention": {"mode": "fixed"}}, "Sparse attention is not supported"),
        ({"autotuning": {"enabled": "true"}}, "Autotuning is not supported"),
        ({"expert_parallel": {"enabled": True}}, "(MoE) is not supported"),
        ({"compression_training": {"a": {"b": {"enabled": True}}}}, "Compression training"),
        ({"gradient_allreduce_op": "sum"}, "Gradients are always averaged"),
        ({"data_types": {"param_dtype": "bf16"}}, "select float32"),
        ({"strict": True, "fp16": {"enable": True}}, "Did you mean fp16.enabled?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_give_the_path_the_value_and_the_fix(config, message):
    with pytest.raises(ConfigError) as error:
        load_config(config)
    assert message in str(error.value)


def test_all_bad_values_are_reported_at_once():
    with pytest.raises(ConfigError, match=r"train_batch_size = 0.*\n.*lr = -1.*\n.*stage = 9"):
        load_config({"train_batch_size": 0, **adam(lr=-1), **zero(stage=9)})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"gradient_cliping": 1}, "Did you mean gradient_clipping?"),
        ({"Gradient-Clipping": 1}, "Did you mean gradient_clipping?"),
        (adam(weight_decy=1), "Did you mean optimizer.params.weight_decay?"),
        ({"offload_optimizer": {}}, "It belongs at zero_optimization.offload_optimizer."),
        ({"ofload_optimizer": {}}, "Did you mean zero_optimization.offload_optimizer?"),
        (zero(gradient_clipping=1), "It belongs at gradient_clipping."),
        ({"optimizer": {"type": "SGD", "lr": 1}}, "It belongs at optimizer.params.lr."),
        (adam(momentum=0.9), "This type takes lr, weight_decay"),
        ({"optimizer": {"type": "AdamW."}}, "No class has that name. Did you mean AdamW?"),
        ({"xyz": 1}, "xyz = 1: Unknown key."),
        ({"memory_breakdown": True}, "No effect."),
        (zero(stage=2, offload_param={"device": "cpu"}), "No effect at stage 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_does_nothing_is_warned_of_once(config, message, capsys):
    load_config(config)
    loaded = load_config(config)
    assert capsys.readouterr().err.count(message) == 1
    assert loaded.zero_optimization.offload_param.device == "none"
    assert loaded.optimizer is None or loaded.optimizer.params == {}


def test_only_the_first_rank_warns(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    load_config({"xyz": 1})
    assert capsys.readouterr().err == ""


def test_every_key_is_declared_with_a_sentence():
    for _, model in sections():
        for name in model.model_fields:
            assert model.key(name).text.endswith("."), name


PATHS = [(*path, name) for path, model in sections() for name in model.spellings()]
TOP_LEVEL = load_config({}).model_dump().keys()
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["enabled", "type", "autotp_size", "a.b", 1]), inner)
    ),
    max_leaves=3,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(PATHS), VALUES)
def test_any_value_loads_or_is_a_config_error(path, value):
    for name in reversed(path):
        kind = {"type": "Adam" if "optimizer" in path else "OneCycle"} if name == "params" else {}
        value = {name: value, **kind}
    with contextlib.suppress(ConfigError):
        assert json.loads(load_config(value).model_dump_json()).keys() == TOP_LEVEL


def test_loading_does_not_import_torch():
    script = (
        "import sys, zerocore.config as config;"
        "config.load_config({'optimizer': {'type': 'adam'}});"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_what_deepspeed_trains_with_is_accepted():
    zeros = {"min_loss_scale": 0, "loss_scale_window": 0}
    for fp16 in ({"enabled": False}, {"enabled": True, "loss_scale": 128}):
        assert load_config({"fp16": fp16 | zeros}).fp16.min_loss_scale == 0
    with pytest.raises(ConfigError, match=r"(?s)min_loss_scale = 0: A dynamic.*loss_scale_window"):
        load_config({"fp16": {"enabled": True} | zeros})
    flags = {"gradient_clipping": True, "flops_profiler": True, "comms_logger": False}
    config = load_config({"strict": True, **flags, **zero(grad_hooks=False)})
    assert config.gradient_clipping == 1 and config.flops_profiler.enabled
