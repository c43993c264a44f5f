"""Scripts that use DeepSpeed's helper functions and classes."""

import argparse
import logging
import random
from unittest import mock

import deepspeed
import numpy as np
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime import lr_schedules
from deepspeed.runtime import utils as runtime_utils
from torch import nn

from tests import parity
from tests.compat.clients.attributes import counted, engine_for
from tests.ranks import logged
from zerocore.errors import ConfigError, UnsupportedError, UsageError


def a_config_is_parsed_without_an_engine():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig, ZeroStageEnum
    from deepspeed.runtime.zero.offload_config import (
        DeepSpeedZeroOffloadOptimizerConfig,
        OffloadDeviceEnum,
    )

    config = deepspeed.DeepSpeedConfig(
        {"train_batch_size": 16, "gradient_accumulation_steps": 2, "gradient_clipping": True}
    )
    assert (config.train_micro_batch_size_per_gpu, config.world_size) == (4, 2)
    assert config.gradient_clipping == 1.0 and not config.zero_enabled
    assert not (config.float16_config.enabled or config.monitor_config.tensorboard.enabled)
    with pytest.raises(deepspeed.DeepSpeedConfigError, match="train_batch_size"):
        deepspeed.DeepSpeedConfig({})

    offload = DeepSpeedZeroOffloadOptimizerConfig(device=OffloadDeviceEnum.cpu, pin_memory=False)
    zero = DeepSpeedZeroConfig(stage=ZeroStageEnum.weights, offload_optimizer=offload)
    assert zero.stage == ZeroStageEnum.weights and zero.offload_param is None
    assert zero.offload_optimizer.device == OffloadDeviceEnum.cpu
    assert zero.param_persistence_threshold == 100_000 and not zero.offload_optimizer.pin_memory
    major, minor = deepspeed.__version_major__, deepspeed.__version_minor__
    assert deepspeed.version.startswith(f"{major}.{minor}.{deepspeed.__version_patch__}+")
    assert deepspeed.git_version_info.version == deepspeed.__version__


def flags_describe_a_schedule():
    parser = deepspeed.add_config_arguments(
        deepspeed.add_tuning_arguments(argparse.ArgumentParser())
    )
    assert lr_schedules.get_config_from_args(parser.parse_args([]))[0] is None
    flags = ["--lr_schedule", lr_schedules.ONE_CYCLE, "--cycle_first_step_size", "2"]
    section, _ = lr_schedules.get_config_from_args(args := parser.parse_args(flags))
    assert section["params"][lr_schedules.CYCLE_FIRST_STEP_SIZE] == 2
    args.deepscale_config = parity.config_for(0, scheduler=section)
    with engine_for(None, make_optimizer=parity.adamw, args=args) as engine:
        parity.train_engine(engine, parity.plain_loss, 2)
        assert engine.get_lr() == engine.lr_scheduler.max_lrs == [0.1]


def leaf_marks_are_set_listed_and_cleared():
    utils, model = deepspeed.utils, parity.Net(depth=2)
    first, second = model.blocks
    assert utils.set_z3_leaf_modules_by_suffix(model, [".up"]) == ([first.up, second.up], [])
    found = utils.set_z3_leaf_modules_by_name(model, ["blocks.1", "up"], raise_if_not_found=False)
    assert found == ([second], ["up"]) and utils.z3_leaf_module(second)
    with pytest.raises(ConfigError, match="tail"):
        utils.set_z3_leaf_modules_by_name(model, ["head", "tail"])
    assert utils.get_z3_leaf_modules(model) == [first.up, second, second.up]
    utils.unset_z3_leaf_modules(model, [nn.Linear])
    utils.set_z3_leaf_module(first, True)
    assert utils.get_z3_leaf_modules(model) == [first, second]


def models_are_built_on_a_device():
    with deepspeed.OnDevice(torch.float16):
        layer, table, counts = nn.BatchNorm1d(3), torch.arange(3), torch.zeros(2, dtype=torch.long)
    assert layer.weight.is_meta and layer.weight.requires_grad and layer.running_var.is_meta
    assert (layer.weight.dtype, counts.dtype) == (torch.float16, torch.long)
    assert table.tolist() == [0, 1, 2]
    with deepspeed.utils.OnDevice(torch.bfloat16, "cpu"):
        assert nn.LayerNorm(2).weight.tolist() == [1, 1]
    with deepspeed.OnDevice(torch.float16, enabled=False):
        assert nn.Linear(1, 1).weight.dtype == torch.float32 and not torch.ones(1).is_meta


def named_timers_add_up_their_intervals():
    if deepspeed.get_accelerator().name != "cpu":
        return  # The device keeps its own time.
    timers = deepspeed.utils.timer.SynchronizedWallClockTimer()
    timer = timers("load")
    with mock.patch("time.perf_counter", side_effect=[0, 1, 2, 5, 10, 12]):
        for _ in range(2):
            timer.start()
            timer.stop()
        timer.start()
        with pytest.raises(UsageError, match="running already"):
            timer.start()
        assert timer.elapsed(reset=False) == 2000
    assert (timer.elapsed_total(reset=False), timer.mean()) == (6000, 2000)
    with logged(logging.INFO) as lines:
        timers.log(["load", "unused"], normalizer=2, ranks=[dist.get_rank()])
    assert lines == [f"[Rank {dist.get_rank()}] time (ms) | load: 3000.00"]
    assert timer.elapsed() == 0


def comm_takes_deepspeeds_arguments():
    comm, rank, device = deepspeed.comm, dist.get_rank(), deepspeed.get_accelerator().device()
    comm.reset_log()
    comm.configure(enabled=True, prof_all=False, prof_ops=["reduce_scatter_tensor"])
    value, both = torch.tensor([rank + 1.0], device=device), torch.zeros(2, device=device)
    comm.allgather_fn(both, value)
    assert both.tolist() == [1, 2] and comm.has_all_gather_into_tensor()
    comm.reduce_scatter_fn(output_tensor=value, tensor=both)
    comm.all_reduce(value, prof=True, log_name="mine", debug="caller")
    comm.inference_all_reduce(value, op=comm.ReduceOp.MAX, async_op=True).wait()
    assert value.item() == 6
    counts = {
        name: {size: row["count"] for size, row in rows.items()} for name, rows in counted().items()
    }
    assert counts == {"mine": {4: 1}, "reduce_scatter_tensor": {8: 1}}
    comm.configure(enabled=False, prof_all=True)
    assert comm.get_global_rank(None, 1) == 1 and comm.get_all_ranks_from_group() == [0, 1]
    assert comm.get_global_rank(parity.subgroup([[0], [1]])) == rank
    assert comm.initialize_mesh_device((2,), ("data",))["data"].get_local_rank() == rank
    with mock.patch("zerocore.comm.world.init_distributed", autospec=True) as join:
        deepspeed.init_distributed("gloo", True, 1, True, None, None, None, 5, 6)
    assert join.call_args.args[7:] == (None, 5, 6)


def the_accelerator_has_its_older_names():
    accelerator = deepspeed.get_accelerator()
    made = accelerator.LongTensor([1, 2]), accelerator.HalfTensor(2, 3), accelerator.FloatTensor()
    assert [(each.dtype, each.shape) for each in made] == [
        (torch.int64, (2,)), (torch.float16, (2, 3)), (torch.float32, (0,)),
    ]  # fmt: skip
    assert made[0].tolist() == [1, 2] and all(map(accelerator.on_accelerator, made))
    accelerator.reset_max_memory_cached()
    assert accelerator.memory_cached() > 0 and accelerator.max_memory_cached() > 0
    assert accelerator.memory_stats()["allocated_bytes.all.peak"] > 0
    assert accelerator.is_synchronized_device() == (accelerator._name == "cpu")
    accelerator.lazy_call(lambda: accelerator.manual_seed(5))
    assert accelerator.default_generator(accelerator.current_device()).initial_seed() == 5
    with torch.profiler.profile() as trace:
        assert deepspeed.utils.instrument_w_nvtx(abs)(-1) == 1
    assert ("abs" in [event.name for event in trace.events()]) == (accelerator._name == "cpu")
    assert not deepspeed.ops.__compatible_ops__[deepspeed.ops.op_builder.AsyncIOBuilder.NAME]
    with pytest.raises(UnsupportedError, match="fused_lamb"):
        deepspeed.ops.op_builder.FusedLambBuilder().load()


def small_functions_do_their_jobs(folder):
    from deepspeed.compression.helper import recursive_getattr, recursive_setattr
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split
    from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

    def draw():
        runtime_utils.set_random_seed(3)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draw() == draw() and runtime_utils.get_global_norm([3.0, 4.0]) == 5
    model = parity.Net()
    recursive_setattr(model, "blocks.1.up", layer := nn.Linear(8, 13))
    assert model.blocks[1].up is recursive_getattr(model, "blocks.1.up") is layer
    (group,) = split({"params": layer.parameters(), "name": "dense"})
    assert group == {"params": [layer.weight, layer.bias], "name": "dense"}
    layer.bias.allreduce = False
    with pytest.raises(UnsupportedError, match="MoE"):
        split([group])
    assert runtime_utils.move_to_device({"a": [layer.bias]}, "cpu")["a"][0] is layer.bias

    files, path = TorchCheckpointEngine(), folder / f"{dist.get_rank()}.pt"
    files.save({"flags": argparse.Namespace(a=1)}, path)
    assert files.load(path)["flags"].a == 1
    outputs, x = [], torch.ones(2, requires_grad=True)
    deepspeed.checkpointing.CheckpointFunction.apply(torch.square, outputs, x).sum().backward()
    assert x.grad.tolist() == [2, 2] and outputs[0].tolist() == [1, 1]

    lamb = deepspeed.ops.lamb.FusedLamb([x], 0.1, True, (0.9, 0.99), 1e-8, False, 0, 0, 5, 0.5)
    assert (lamb.defaults["max_coeff"], lamb.defaults["min_coeff"]) == (5, 0.5)
    with pytest.raises(UnsupportedError, match="1-bit"):
        deepspeed.runtime.fp16.onebit.OnebitAdam([x])
    with logged(logging.INFO) as lines:
        for _ in range(2):
            deepspeed.utils.log_dist_once("once", ranks=[-1])
        runtime_utils.memory_status("now")
    assert len(lines) == 2 and "now | memory" in lines[1]


def clipping_and_autocast_follow_the_engine():
    from deepspeed.runtime.torch_autocast import autocast_if_enabled

    reference, kind = parity.seeded(parity.Net), deepspeed.get_accelerator().name
    optimizer = parity.sgd(reference.parameters())
    _, (norm,) = parity.train_reference(reference, parity.plain_loss, optimizer, 1, clipping=0.1)
    with engine_for(parity.config_for(3, gradient_clipping=0)) as engine:
        engine.backward(parity.plain_loss(engine, dist.get_rank(), 0))
        assert runtime_utils.clip_grad_norm_(engine.parameters(), 0.1) == pytest.approx(norm)
        engine.step()
        parity.assert_same_weights(engine.module, reference)
        with torch.autocast(kind), autocast_if_enabled(engine):
            assert not torch.is_autocast_enabled(kind)
    config = parity.config_for(0, torch_autocast={"enabled": True, "dtype": "bf16"})
    with engine_for(config) as engine, autocast_if_enabled(engine):
        assert engine.module(parity.batch(0, 0)).dtype == torch.bfloat16


def a_script_profiles_by_hand(folder):
    from deepspeed.profiling import flops_profiler as profiling

    macs = 4 * (8 * 8 + 3 * 2 * 8 * 13 + 8 * 3)
    size = sum(parameter.numel() for parameter in parity.Net().parameters())
    model, file = parity.Net(), folder / "profiles" / f"{dist.get_rank()}.txt"
    found = profiling.get_model_profile(model, (4, 8), as_string=False, output_file=file)
    assert found == (2 * macs, macs, size) and not model.training
    assert "up (Linear)" in file.read_text()
    found = profiling.get_model_profile(
        model, args=[torch.ones(4, 8)], output_file=file, ignore_modules=[nn.Linear]
    )
    assert found == ("5.7 K", "2.85 KMACs", "834") and "Linear" not in file.read_text()
    assert profiling.flops_to_string(1.5e9) == "1.5 GFLOPS"
    assert profiling.params_to_string(1.5e9) == "1.5 B"

    with engine_for(parity.config_for(3, activation_checkpointing={"enabled": True})) as engine:
        profiler = profiling.FlopsProfiler(engine)
        profiler.start_profile()
        parity.train_engine(engine, parity.plain_loss, 1)
        profiler.stop_profile()
        parity.train_engine(engine, parity.plain_loss, 1)
        assert (profiler.get_total_macs(), profiler.get_total_params()) == (macs, size)
        assert profiler.get_total_duration() > 0
        profiler.end_profile()
        assert profiler.get_total_flops() == 0
