"""The calls of OpenRLHF's actor, which sleeps between updates and sends out its weights."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from transformers.integrations import HfDeepSpeedConfig

from tests.compat.clients import common
from tests.compat.clients.replays.reference import ADAM, loss_of, schedule_for

ASLEEP = [
    OffloadStateTypeEnum.optim_states,
    OffloadStateTypeEnum.contiguous_grad_buffer,
    OffloadStateTypeEnum.hp_params,
    OffloadStateTypeEnum.lp_grads,
]


def config_for(stage, **sections):
    sizes = ["max_live_parameters", "max_reuse_distance", "param_persistence_threshold"]
    sizes = [f"stage3_{name}" for name in (*sizes, "prefetch_bucket_size")]
    return {
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 2,
        "steps_per_print": 100,
        "zero_optimization": {
            "stage": stage,
            **dict.fromkeys([*sizes, "sub_group_size", "reduce_bucket_size"], "auto"),
            "offload_param": {"device": "none"},
            "offload_optimizer": {"device": "none", "pin_memory": True},
            "zero_hpz_partition_size": 1,
            "zero_quantized_weights": False,
            "zero_quantized_gradients": False,
        },
        "bf16": {"enabled": False},
        "gradient_clipping": 1.0,
        "data_types": {"grad_accum_dtype": None},
        "checkpoint": {"load_universal": False},
        "compile": {"deepcompile": False},
        "tensor_parallel": {"autotp_size": 1},
        **sections,
    }


def start(folder, stage, trains=True):
    config = config_for(stage)
    if trains:
        config["optimizer"] = {"type": "AdamW", "params": ADAM}
    keeps_loading_sharded = HfDeepSpeedConfig(config)  # noqa: F841
    model = common.load(folder)
    return deepspeed.initialize(
        args={"local_rank": dist.get_rank()},
        model=model,
        model_parameters=model.parameters() if trains else None,
        lr_scheduler=schedule_for if trains else None,
        config=config,
        dist_init_required=True,
    )[0]


def update(actor, index):
    actor.reload_states(non_blocking=True)
    actor.backward(loss_of(actor, index))
    actor.step()
    actor.optimizer.offload_states(
        include=ASLEEP, device=OffloadDeviceEnum.cpu, pin_memory=True, non_blocking=True
    )
    actor.empty_partition_cache()


def weights_for_the_sampler(model, stage):
    sent = {}
    for name, parameter in model.named_parameters():
        shape = parameter.ds_shape if stage == 3 else parameter.shape
        with deepspeed.zero.GatheredParameters([parameter], enabled=stage == 3):
            sent[name] = torch.empty(shape).copy_(parameter.data)
    return sent


@common.script()
def train(folder, stage, output):
    assert deepspeed.version >= "0.16.4"
    actor, frozen = start(folder, stage), start(folder, 3 if stage == 3 else 0, trains=False)
    with torch.no_grad():
        torch.testing.assert_close(loss_of(frozen, 0), loss_of(actor, 0))
    for index in range(2):
        update(actor, index)
    actor.save_checkpoint(output, tag="global_step2", client_state={"consumed_samples": 8})
    (output / "global_step2" / "metric.json").write_text("{}")
    dist.barrier()

    actor = start(folder, stage)
    _, state = actor.load_checkpoint(
        output,
        None,
        load_module_strict=True,
        load_optimizer_states=True,
        load_lr_scheduler_states=True,
        load_module_only=False,
    )
    for index in range(state["consumed_samples"] // 4, 4):
        update(actor, index)
    sent = weights_for_the_sampler(actor.module, stage)
    saved = actor._consolidated_16bit_state_dict() if stage == 3 else actor.module.state_dict()
    if dist.get_rank() == 0:
        assert saved.keys() >= actor.module.state_dict().keys() - {"lm_head.weight"}
        torch.testing.assert_close({name: saved[name] for name in sent}, sent, check_device=False)
    return sent
