"""Configs as users of Hugging Face's libraries write them. None stands for plain DDP."""

import pytest
import torch


def auto_config(stage, offload=False, **top_level):
    zero = {"stage": stage, "reduce_bucket_size": "auto"}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if stage == 3:
        zero["offload_param"] = {"device": "cpu" if offload else "none"}
        zero["stage3_prefetch_bucket_size"] = "auto"
        zero["stage3_param_persistence_threshold"] = "auto"
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    automatic = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping"]
    return {
        **dict.fromkeys([*automatic, "gradient_accumulation_steps"], "auto"),
        "fp16": {"enabled": "auto"},
        "bf16": {"enabled": "auto"},
        "zero_optimization": zero,
        **top_level,
    }


CONFIGS = {
    "stage 1": auto_config(1),
    "stage 2": auto_config(2),
    "stage 2, offload": auto_config(2, offload=True),
    "stage 3": auto_config(3),
    "stage 3, backend": auto_config(3, same_host_transport=False),
    "stage 3, offload": auto_config(3, offload=True),
}


def each_config(*names):
    names = names or list(CONFIGS)
    return pytest.mark.parametrize("config", [CONFIGS[name] for name in names], ids=names)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
