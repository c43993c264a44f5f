"""Scripts that use DeepSpeed's rarer attributes of the engine, the optimizer and parameters."""

import contextlib
import csv
import math
import time

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import groups

from tests import parity
from tests.parity import Net, config_for, plain_loss, seeded, sgd, train_engine
from zerocore.errors import UnsupportedError, UsageError


@contextlib.contextmanager
def engine_for(config, model=None, make_optimizer=sgd, **arguments):
    model = model or seeded(Net)
    optimizer = make_optimizer and make_optimizer(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, **arguments)
    yield engine
    engine.destroy()


def trained_plainly(steps, **options):
    model = seeded(Net)
    parity.train_reference(model, plain_loss, sgd(model.parameters()), steps, **options)
    return model


def settings_have_getters():
    config = config_for(
        3,
        gas=2,
        zero={"stage3_max_live_parameters": 77, "offload_optimizer": {"device": "cpu"}},
        optimizer={"type": "AdamW", "params": {"lr": 0.5}},
        scheduler={"type": "WarmupLR", "params": {"warmup_min_lr": 0.1}},
        bf16={"enabled": True},
        dataloader_drop_last=True,
    )
    rows = torch.zeros(32, 8)
    with engine_for(config, make_optimizer=None, training_data=rows, collate_fn=list) as engine:
        assert (engine.optimizer_params(), engine.scheduler_name()) == ({"lr": 0.5}, "WarmupLR")
        assert engine.scheduler_params() == {"warmup_min_lr": 0.1}
        assert (engine.lr_scheduler.min_lrs, engine.lr_scheduler.max_lrs) == ([0.1], [0.5])
        assert (engine.zero_max_live_parameters(), engine.zero_reduce_bucket_size()) == (77, 150)
        assert engine.zero_hpz_partition_size() == 1 and engine.dataloader_drop_last()
        assert engine.get_data_types() == (torch.bfloat16, torch.float32)
        assert engine.communication_data_type is torch.bfloat16
        assert engine.torch_autocast_dtype() is None and engine.initial_dynamic_scale() == 65536
        assert engine.training_data is rows and engine.collate_fn is list
        assert engine.client_optimizer is engine.client_lr_scheduler is None
        assert engine.param_names[engine.module.head.bias] == "head.bias"
        assert not (engine.pipeline_parallelism or engine.has_moe_layers or engine.autotp_size())
        assert not (engine.flops_profiler_enabled() or engine.curriculum_learning_enabled())
        for name in dir(type(engine)):
            if name.startswith(("zero_", "flops_profiler_")) and name != "zero_grad":
                getattr(engine, name)()

        assert engine._config.train_batch_size == 16 and engine._config._param_dict == config
        assert engine._config.zero_config.max_live_parameters == 77
        engine.set_train_batch_size(24)
        assert engine._config.gradient_accumulation_steps == 3
        with pytest.raises(UsageError, match="no effect"):
            engine._config.gradient_clipping = 2.0
        with pytest.raises(UnsupportedError, match="curriculum"):
            engine.set_data_post_process_func(print)


def groups_follow_the_mesh():
    rank, world = dist.get_rank(), dist.group.WORLD
    with engine_for(config_for(1)) as engine:
        assert groups._get_data_parallel_group() is engine.seq_data_parallel_group is world
        assert deepspeed.utils.get_data_parallel_world_size() == 2
        assert groups._get_data_parallel_rank() == engine.get_data_parallel_rank() == rank
        assert groups._get_sequence_parallel_world_size() == groups._get_model_parallel_world_size()
        assert groups._get_sequence_parallel_rank() == engine.get_model_parallel_rank() == 0
        with pytest.raises(UsageError, match="no sequence-parallel group"):
            groups._get_sequence_parallel_group()

    mpu = parity.mpu_of(data=[[0], [1]], model=[[0, 1]])
    with engine_for(config_for(1), mpu=mpu) as engine:
        assert groups.mpu is mpu and groups._get_data_parallel_world_size() == 1
        assert groups.get_model_parallel_group() is mpu.get_model_parallel_group()
        assert groups.get_model_parallel_rank() == engine.get_model_parallel_rank() == rank
        assert groups.get_tensor_model_parallel_rank() == engine.get_tensor_parallel_rank() == rank
        assert deepspeed.DeepSpeedConfig(config_for(1), mpu).train_batch_size == 4

    mpu = parity.mpu_of(data=[[0], [1]], sequence=[[0, 1]], sequence_data=[[0, 1]])
    with engine_for(config_for(1), mpu=mpu):
        assert groups._get_sequence_parallel_group() is mpu.get_sequence_parallel_group()
        assert groups._get_sequence_parallel_rank() == rank
        assert groups._get_sequence_data_parallel_world_size() == 2
        assert groups._get_data_parallel_world_size() == 1


def the_module_state_goes_out_and_back(folder):
    saved = trained_plainly(1).state_dict()
    for stage in (2, 3):
        model = seeded(Net)
        model.stem.requires_grad_(False)
        config = config_for(stage, zero={"stage3_gather_16bit_weights_on_model_save": True})
        with engine_for(config, model) as engine:
            engine.load_module_state_dict({"module": saved})
            state = engine.module_state_dict(prefix="m.", exclude_frozen_parameters=True)
            expected = {f"m.{k}": value for k, value in saved.items() if not k.startswith("stem")}
            torch.testing.assert_close({k: value.clone() for k, value in state.items()}, expected)
            assert engine.save_fp16_model(folder)
            torch.testing.assert_close(torch.load(folder / "pytorch_model.bin"), saved)


def reducing_by_hand_gives_the_same_weights():
    reference = trained_plainly(2)
    with engine_for(config_for(1, comms_logger={"enabled": True})) as engine:
        engine.enable_backward_allreduce = False
        for index in range(2):
            deepspeed.comm.reset_log()
            engine.backward(plain_loss(engine, dist.get_rank(), index))
            assert "reduce_scatter_tensor" not in counted()
            engine.allreduce_gradients()
            assert "reduce_scatter_tensor" in counted()
            engine.step()
        parity.assert_same_weights(engine.module, reference)


def counted():
    return deepspeed.comm.log_summary(return_dict=True)["summary"]


def the_scripts_metrics_reach_the_monitors(folder):
    from deepspeed.monitor.config import get_monitor_config
    from deepspeed.monitor.monitor import MonitorMaster

    def rows(job, name):
        return list(csv.reader((folder / job / name).read_text().splitlines()))[1:]

    section = {"enabled": True, "output_path": str(folder), "job_name": "engine"}
    events = [("Eval/loss", torch.tensor(0.5), 8), ("Eval/loss", dist.get_rank(), 16)]
    with engine_for(config_for(2, csv_monitor=section)) as engine:
        assert engine.monitor.enabled
        engine.monitor.write_events(events)
    own = MonitorMaster(get_monitor_config({"csv_monitor": section | {"job_name": "own"}}))
    own.write_events(events)
    dist.barrier()
    for job in ("engine", "own"):
        assert rows(job, "Eval_loss.csv") == [["8", "0.5"], ["16", "0.0"]]
    with engine_for(config_for(2)) as engine:
        assert not engine.monitor.enabled
        engine.monitor.write_events(events)


def the_engines_timers_count():
    with engine_for(config_for(2, gas=2, wall_clock_breakdown=True, steps_per_print=9)) as engine:
        meter = engine.tput_timer
        assert engine.get_wall_clock_timers() == {}
        train_engine(engine, plain_loss, 2)
        assert meter.avg_samples_per_sec() == -math.inf
        start = time.perf_counter()
        train_engine(engine, plain_loss, 1)
        assert meter.avg_samples_per_sec() >= 16 / (time.perf_counter() - start)
        assert meter.avg_samples_per_sec() == 16 / meter.total_elapsed_time
        assert (meter.micro_step_count, meter.global_step_count) == (6, 3)
        meter.update_epoch_count()
        assert (meter.epoch_count, meter.micro_step_count) == (1, 0)

        times = engine.get_wall_clock_timers()
        assert len(times) == 10 and min(times.values()) > 0
        assert times["bwd"] == times["bwd_inner"] + times["bwd_allreduce"]
        assert times["fwd"] == 2 * times["fwd_microstep"]
        assert engine.get_wall_clock_timers() == times
        assert engine.timers("own") is engine.timers("own")


def the_optimizer_has_its_class_and_its_scaler():
    kinds = [FP16_Optimizer, BF16_Optimizer, DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3]
    for kind, stage, precision in zip(kinds, (0, 0, 2, 3), ["fp16", "bf16"] * 2, strict=True):
        with engine_for(config_for(stage, **{precision: {"enabled": True}})) as engine:
            assert [each for each in kinds if isinstance(engine.optimizer, each)] == [kind]
            assert isinstance(engine.optimizer, deepspeed.DeepSpeedOptimizer)
            assert engine.optimizer.needs_scaler() == (precision == "fp16")
    with pytest.raises(UnsupportedError, match="by hand"):
        FP16_Optimizer(engine.optimizer)

    fp16 = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 5}
    with engine_for(config_for(2, fp16=fp16)) as engine:
        optimizer, scaler = engine.optimizer, engine.optimizer.loss_scaler
        assert (scaler.cur_scale, scaler.loss_scale, scaler.scale_window) == (8, 8, 5)
        optimizer.override_loss_scale(64)
        optimizer.set_lr(0.05)
        optimizer.backward(plain_loss(engine, dist.get_rank(), 0))
        with pytest.raises(UsageError, match="old loss scale"):
            optimizer.override_loss_scale(2)
        optimizer.step()
        assert (optimizer.get_lr(), scaler.cur_iter, optimizer.cur_scale) == (0.05, 1, 64)
        assert not optimizer.loss_scale_config.dynamic_loss_scale
        parity.assert_same_weights(engine.module, trained_plainly(1), rtol=0, atol=1e-3)


def a_stage_3_parameter_has_methods():
    plain = seeded(Net)
    assert not any(hasattr(plain.head.weight, name) for name in ("all_gather", "ds_persist"))
    with deepspeed.zero.Init():
        model = seeded(Net)
    weight, bias = model.head.weight, model.head.bias
    model.extra = torch.nn.Parameter(torch.full([5], 1.0 + dist.get_rank()))
    weight.convert_to_zero_parameters([model.extra, weight])
    assert (model.extra.numel(), model.extra.ds_numel, model.extra.partition_numel()) == (0, 5, 3)

    config = config_for(3, zero={"stage3_param_persistence_threshold": 3})
    with engine_for(config, model) as engine:
        assert (weight.partition_numel(), bias.partition_numel()) == (12, 2)
        assert bias.ds_persist and not weight.ds_persist
        assert weight.ds_process_group is dist.group.WORLD
        summary = weight.ds_summary()
        assert (summary["status"], summary["ds_shape"]) == ("NOT_AVAILABLE", (3, 8))

        weight.all_gather_coalesced([weight, model.extra]).wait()
        assert torch.equal(weight, plain.head.weight) and model.extra.tolist() == [1] * 5
        model.extra.data.fill_(7)
        weight.data.zero_()
        model.extra.partition(has_been_updated=True)
        weight.partition()
        parity.assert_nothing_gathered(engine)

        weight.all_gather()  # And a step before it is released.
        train_engine(engine, plain_loss, 1)
        weight.partition()
        weights = parity.full_weights(model)
        assert weights.pop("extra").tolist() == [7] * 5
        torch.testing.assert_close(weights, dict(trained_plainly(1).named_parameters()))
