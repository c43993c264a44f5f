"""Scripts that use DeepSpeed's deeper paths by hand."""

import importlib
import io
import logging

import deepspeed
import pytest
import torch

import zerocore
from tests import parity
from tests.ranks import logged
from zerocore.compat.paths import MODULES, NAMES
from zerocore.errors import ConfigError, UnsupportedError


def every_listed_name_exists():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in NAMES.get(path, ()):
            getattr(module, name)


def each_class_is_one_object():
    from deepspeed.accelerator import get_accelerator
    from deepspeed.launcher.runner import DEEPSPEED_ENVIRONMENT_NAME
    from deepspeed.ops.op_builder import CPUAdamBuilder
    from deepspeed.runtime.activation_checkpointing import checkpointing
    from deepspeed.runtime.engine import DeepSpeedEngine
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
    from deepspeed.utils.logging import logger

    assert deepspeed.DeepSpeedEngine is DeepSpeedEngine is zerocore.Engine
    assert deepspeed.zero.Init is zerocore.zero.Init
    assert ZeroParamStatus is zerocore.zero.ZeroParamStatus
    assert get_accelerator() is zerocore.get_accelerator()
    assert CPUAdamBuilder is get_accelerator().get_op_builder("CPUAdamBuilder")
    assert checkpointing.checkpoint is zerocore.checkpointing.checkpoint
    assert logger is deepspeed.utils.logger is logging.getLogger("zerocore")
    assert deepspeed.comm.get_rank() == torch.distributed.get_rank()
    assert "WarmupDecayLR" in deepspeed.runtime.lr_schedules.VALID_LR_SCHEDULES
    assert DEEPSPEED_ENVIRONMENT_NAME == ".deepspeed_env"


def what_is_out_of_scope_imports_and_is_refused_by_name():
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule

    class Pipelined(PipelineModule):
        pass

    assert not isinstance(parity.Net(), deepspeed.PipelineEngine)
    refusals = {Pipelined: "pipeline", MoE: "MoE", deepspeed.init_inference: "inference engine"}
    for make, feature in refusals.items():
        with pytest.raises(UnsupportedError, match=feature):
            make(parity.Net())


def host_optimizers_train_like_torchs():
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    settings = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
    config = parity.config_for(2, zero={"offload_optimizer": {"device": "cpu"}})
    for ours, extra, theirs in [
        (DeepSpeedCPUAdam, {}, torch.optim.AdamW),
        (DeepSpeedCPUAdam, {"adamw_mode": False}, torch.optim.Adam),
        (DeepSpeedCPUAdagrad, {}, torch.optim.Adagrad),
    ]:
        reference, model = parity.seeded(parity.Net), parity.seeded(parity.Net)
        reference.to(zerocore.get_accelerator().device())
        optimizer = theirs(reference.parameters(), **settings)
        parity.train_reference(reference, parity.plain_loss, optimizer, 3)
        optimizer = ours(model.parameters(), **settings, **extra)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        parity.train_engine(engine, parity.plain_loss, 3)
        parity.assert_same_weights(model, reference)
        engine.destroy()


def clones_leave_the_bucket_behind_and_keep_ties():
    bucket = torch.arange(100_000.0)
    state = {"a": bucket[:4], "tied": bucket[:4], "more": [bucket[4:6], "text"]}
    clones = deepspeed.checkpoint.utils.clone_tensors_for_torch_save(state)
    torch.save(clones, file := io.BytesIO())
    assert file.tell() < 4000
    assert clones["a"] is clones["tied"] and clones["a"].tolist() == [0, 1, 2, 3]
    assert clones["more"][0].tolist() == [4, 5] and clones["more"][1] == "text"


def a_leaf_module_is_gathered_as_one():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ModuleList([torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)])

        def forward(self, x):
            return [expert.weight.ds_status.name for expert in self.experts]

    model = torch.nn.Module()
    model.layer = Experts()
    with pytest.raises(ConfigError, match="no module of"):
        deepspeed.utils.set_z3_leaf_modules(model, ["Expert"])
    for leaf in ("Experts", Experts):
        assert deepspeed.utils.set_z3_leaf_modules(model, [leaf]) == [model.layer]
    engine, *_ = deepspeed.initialize(model=model, config=parity.config_for(3))
    assert model.layer(None) == ["AVAILABLE"] * 2
    engine.destroy()


def only_saved_weights_gain_a_status():
    seen = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(x, None, weight, bias)
            return x @ weight.T + bias

        @staticmethod
        def backward(ctx, gradient):
            x, _, weight, _ = tensors = ctx.saved_tensors
            seen.extend(getattr(each, "ds_status", None) for each in (gradient, *tensors))
            return gradient @ weight, gradient.T @ x, gradient.sum(0)

    class Layer(torch.nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight, self.bias)

    zero = {"stage3_param_persistence_threshold": 3}  # The bias stays whole.
    config = parity.config_for(3, zero=zero, optimizer={"type": "Adam"})
    engine, *_ = deepspeed.initialize(model=Layer(8, 3), config=config)
    engine.backward(engine(parity.batch(0, 0)).sum())
    engine.destroy()
    assert seen == [None] * 3 + [zerocore.zero.ZeroParamStatus.AVAILABLE] * 2
    assert not hasattr(torch.Tensor, "ds_status")
    assert not hasattr(torch.nn.Linear(1, 1).weight, "ds_status")


def messages_come_from_the_ranks_that_are_asked():
    with logged(logging.INFO) as lines:
        deepspeed.utils.log_dist("all", ranks=[-1])
        deepspeed.utils.log_dist("second", ranks=[1])
        deepspeed.runtime.utils.see_memory_usage("unforced")
        deepspeed.runtime.utils.see_memory_usage("forced", force=True)
    expected = [["[Rank 0] all", "forced"], ["[Rank 1] all", "[Rank 1] second"]]
    assert [line.partition(":")[0] for line in lines] == expected[deepspeed.comm.get_rank()]
