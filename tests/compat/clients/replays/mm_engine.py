"""The calls of mmengine's DeepSpeedStrategy, which keeps its schedule out of the engine."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.runtime.fp16.onebit import OnebitAdam, OnebitLamb, ZeroOneAdam

from tests.compat.clients import common
from tests.compat.clients.replays.reference import ADAM, loss_of, schedule_for

REGISTERED = [DeepSpeedCPUAdam, FusedAdam, FusedLamb, OnebitAdam, OnebitLamb, ZeroOneAdam]


def start(folder, stage):
    registry = {kind.__name__: kind for kind in REGISTERED}
    assert len(registry) == len(REGISTERED) and "FusedLamb" in registry
    model = common.load(folder)
    optimizer = registry["FusedAdam"](model.parameters(), **ADAM)
    config = {
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "gradient_clipping": 1.0,
        "gradient_accumulation_steps": 1,
        "train_micro_batch_size_per_gpu": 2,
        "steps_per_print": 10000000000000,
    }
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, schedule_for(optimizer)


def run(engine, schedule, indices):
    for index in indices:
        engine.backward(loss_of(engine, index))
        engine.step()
        schedule.step()


@common.script()
def train(folder, stage, output):
    deepspeed.init_distributed(dist_backend=dist.get_backend())
    engine, schedule = start(folder, stage)
    run(engine, schedule, range(2))
    extras = {"meta": {"iter": 2}, "param_schedulers": [schedule.state_dict()]}
    engine.save_checkpoint(
        output, "iter_2.pth", extras, save_latest=False, exclude_frozen_parameters=None
    )

    engine, schedule = start(folder, stage)
    _, extras = engine.load_checkpoint(output, tag="iter_2.pth", load_optimizer_states=True)
    schedule.load_state_dict(extras.pop("param_schedulers")[0])
    run(engine, schedule, range(extras.pop("meta")["iter"], 4))
    if stage == 3:
        state = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=None)
    else:
        state = engine.module_state_dict(exclude_frozen_parameters=None)
    if dist.get_rank() == 0:
        torch.save(state, output / "weights.pth")
    dist.barrier()
    return torch.load(output / "weights.pth", "cpu")
