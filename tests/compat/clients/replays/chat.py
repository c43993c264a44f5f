"""The calls of DeepSpeed-Chat's first step, supervised fine-tuning."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.compression.helper import recursive_getattr, recursive_setattr
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from transformers.integrations import HfDeepSpeedConfig

from tests.compat.clients import common
from tests.compat.clients.replays.reference import ADAM, loss_of, schedule_for


def config_for(stage):
    return {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "steps_per_print": 10,
        "zero_optimization": {
            "stage": stage,
            "offload_param": {"device": "none"},
            "offload_optimizer": {"device": "none"},
            "stage3_param_persistence_threshold": 1e2,
            "stage3_max_live_parameters": 3e7,
            "stage3_prefetch_bucket_size": 3e7,
            "memory_efficient_linear": False,
        },
        "bfloat16": {"enabled": False},
        "gradient_clipping": 1.0,
        "prescale_gradients": False,
        "wall_clock_breakdown": False,
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512, "inference_tp_size": 1},
        "tensorboard": {"enabled": False, "output_path": "", "job_name": "step1"},
    }


def replace_a_layer(model, name):
    """As its LoRA does: a new module around the old one's weight, which may be sharded."""
    weight = recursive_getattr(model, name).weight
    rows, columns = getattr(weight, "ds_shape", weight.shape)
    layer = torch.nn.Linear(columns, rows, bias=False, device="meta")
    layer.weight = weight
    recursive_setattr(model, name, layer)
    assert model.get_submodule(name) is layer


def save(model, stage, file):
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), file)  # At stage 3 too, before the real weights follow.
    if stage == 3:
        state = {}
        for name, parameter in model.named_parameters():
            missing = [parameter] if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE else []
            with deepspeed.zero.GatheredParameters(missing, enabled=True):
                state[name] = parameter.data.cpu()
        if dist.get_rank() == 0:
            torch.save(state, file)


@common.script()
def train(folder, stage, output):
    deepspeed.init_distributed()
    config = config_for(stage)
    keeps_loading_sharded = HfDeepSpeedConfig(config)  # noqa: F841
    model = common.load(folder)
    replace_a_layer(model, "model.layers.0.mlp.up_proj")
    optimizer = FusedAdam(model.parameters(), **ADAM)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        config=config,
        lr_scheduler=schedule_for(optimizer),
        dist_init_required=True,
    )
    engine.gradient_checkpointing_enable()
    for epoch in range(2):
        engine.train()
        for index in range(4 * epoch, 4 * epoch + 4):
            engine.backward(loss_of(engine, index))
            engine.step()
        with torch.no_grad():
            dist.all_reduce(loss_of(engine.eval(), 99))
        engine.tput_timer.update_epoch_count()
    assert engine.tput_timer.avg_samples_per_sec() > 0
    save(engine.module, stage, output / "pytorch_model.bin")
    dist.barrier()
    return torch.load(output / "pytorch_model.bin", "cpu")
