"""The calls of Ray Train's example, which steps the optimizer and saves a folder on each rank."""

import shutil

import deepspeed
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from tests.compat.clients import common
from tests.compat.clients.replays.reference import ADAM, loss_of, schedule_for


def start(folder, stage):
    model = common.load(folder)
    config = {
        "optimizer": {"type": "AdamW", "params": ADAM},
        "fp16": {"enabled": False},
        "bf16": {"enabled": False},
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": {"device": "none"},
            "offload_param": {"device": "none"},
            "stage3_param_persistence_threshold": 0,
        },
        "gradient_accumulation_steps": 1,
        "gradient_clipping": True,
        "steps_per_print": 10,
        "train_micro_batch_size_per_gpu": 2,
        "wall_clock_breakdown": False,
    }
    engine, optimizer, _, schedule = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), lr_scheduler=schedule_for, config=config
    )
    assert get_accelerator().device_name(engine.local_rank).startswith(engine.device.type)
    return engine, optimizer, schedule


def run_epoch(engine, optimizer, schedule, epoch):
    for index in (2 * epoch, 2 * epoch + 1):
        engine.backward(loss_of(engine, index))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@common.script()
def train(folder, stage, output):
    engine, *rest = start(folder, stage)
    run_epoch(engine, *rest, epoch=0)
    own = output / f"worker{dist.get_rank()}"
    own.mkdir()
    engine.save_checkpoint(own)
    for rank in range(dist.get_world_size()):  # What `ray.train.report` does with the folders.
        dist.barrier()
        if rank == dist.get_rank():
            shutil.copytree(own, output / "merged", dirs_exist_ok=True)
            shutil.rmtree(own)
    dist.barrier()

    engine, *rest = start(folder, stage)
    engine.load_checkpoint(output / "merged")
    run_epoch(engine, *rest, epoch=1)
    return common.weights_of(engine.module)
