"""Scripts for the recorder to follow. They run on the ranks.

None reads a loss or uploads a batch between steps, since such a wait would hide a missing one.
"""

import contextlib
import math
import tempfile
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import zerocore
from tests.parity import (
    OFFLOADS,
    PLACEMENTS,
    Net,
    adamw,
    batch,
    config_for,
    engine_for,
    on_hosts,
    seeded,
    sgd,
)
from tests.ranks import logged
from tests.streams.recorder import recording
from zerocore import utils
from zerocore.comm.responder import Responder
from zerocore.zero.params import lookup

BF16 = {"bf16": {"enabled": True}}
STATE, WEIGHTS = {"offload_optimizer": {"device": "cpu"}}, {"offload_param": {"device": "cpu"}}
ZENFLOW = {
    "topk_ratio": 0.25,
    "update_interval": 2,
    "select_strategy": "step",
    "select_interval": 5,  # In the middle of a window.
    "full_warm_up_rounds": 1,
    "overlap_step": True,
}


class Skipping(Net):
    def forward(self, x, skipped=()):
        x = self.stem(x.to(self.stem.weight.dtype))
        for index, layer in enumerate([*self.blocks, self.head]):
            x = x if index in skipped else layer(x)
        return x


class Run:
    """An engine and its data."""

    def __init__(self, engine, recorder, folder):
        self.engine, self.recorder, self.folder = engine, recorder, folder
        self.inputs = batch(dist.get_rank(), 0)
        self.weight = engine.module.blocks[0].up.weight

    def backward(self, factor=1.0, **options):
        self.engine.backward(self.engine(self.inputs, **options).float().square().mean() * factor)

    def train(self, steps=1, **options):
        for _ in range(steps * self.engine.gradient_accumulation_steps()):
            self.backward(**options)
            self.engine.step()

    def evaluate(self):
        with torch.no_grad():
            self.engine(self.inputs)


@contextlib.contextmanager
def recorded_run(config, folder=None, make_optimizer=adamw, depth=2):
    model = seeded(lambda: Skipping(depth))
    with recording() as recorder, engine_for(model, config, make_optimizer) as engine, logged():
        yield Run(engine, recorder, folder)


def train(run):
    run.train(factor=math.inf)
    run.train(2)
    assert run.engine.skipped_steps == 1


def train_through_windows(run):
    run.train(7)
    run.engine.flush()
    run.train()


def edit_gradients_in_hooks(run):
    def halve_gradient(*_):
        run.weight.grad.mul_(0.5)

    source = run.engine.train_state.optimizer.source
    source.register_step_pre_hook(halve_gradient)
    source.register_step_post_hook(halve_gradient)
    run.train(4)


def read_state_during_an_upload(run):
    run.train(5)
    utils.safe_get_local_optimizer_state(run.weight, "exp_avg")


def save_and_load(run):
    run.train(3)
    saving = run.engine.save_checkpoint(run.folder, async_save=True)
    run.train(2)
    saving.wait()
    run.evaluate()
    run.engine.load_checkpoint(run.folder)
    run.train()


def only_evaluate(run):
    run.engine.save_checkpoint(run.folder)
    run.evaluate()
    run.engine.load_checkpoint(run.folder)
    run.evaluate()


def read_and_edit(run):
    value = torch.ones(13, 8, device=run.engine.device)
    run.train(3)
    utils.safe_set_full_fp32_param(run.weight, value)
    run.backward()
    utils.safe_set_full_grad(run.weight, utils.safe_get_full_grad(run.weight) / 2)
    run.engine.step()
    utils.safe_get_full_optimizer_state(run.weight, "exp_avg")
    run.evaluate()
    with zerocore.zero.GatheredParameters(run.weight, modifier_rank=0), torch.no_grad():
        run.weight.copy_(value)
    run.evaluate()
    run.engine.module.load_state_dict(Skipping(depth=2).state_dict())
    run.train(2)
    run.engine.offload_states()
    run.engine.reload_states()
    run.train()


def read_across_many_shards(run):
    utils.safe_get_full_fp32_param(run.weight).sum()


def diverge(run):
    """Prefetches guess wrong, and a rank serves gathers that it has no use for."""
    run.train(skipped=[1, 2] * dist.get_rank())
    run.train()
    run.train(skipped=[1, 2])


def leave_a_replay(run):
    run.train(4)
    run.train(skipped=[1] * dist.get_rank())


def read_on_another_stream(run):
    """The weights are still on their way, and forward must wait for them too."""
    run.train(3)
    accelerator = run.recorder.accelerator
    stream, weight = accelerator.Stream(), run.engine.module.blocks[1].up.weight
    stream.wait_stream(accelerator.current_stream())
    with accelerator.stream(stream):
        weight.detach()
    run.train()
    run.engine.destroy()
    weight.sum()


def answer_from_a_thread(run):
    """Rank 1 plays the responder's rounds itself, since the recorder follows only this thread."""
    model = run.engine.train_state.model
    order, visible, fragment = model.order, model.reducer.visible, lookup(run.weight)
    questions = [
        lambda: visible.questions.reduce("reduce"),
        lambda: visible.questions.reduce("average"),
        lambda: visible.questions.gather(fragment).sum(),
        lambda: visible.questions.norm(fragment, 2.0).sum(),
    ]
    with mock.patch.object(Responder, "_serve"):
        run.backward()
        for question in questions:
            order.serve_while_away(order.channel.rounds) if dist.get_rank() else question()
        visible.edit(fragment, "mul_", torch.Tensor.mul_, [torch.ones_like(run.weight)])
        run.engine.step()
        run.backward()
        run.engine.module.stem.weight.grad.sum()
        run.engine.step()


def read_pending_updates(run):
    for _ in range(4):
        run.train()
        for value in run.engine.module.state_dict().values():
            value.sum()


def serve_from_a_thread(run):
    """The same for stage 3's weights, before and after an update."""
    order = run.engine.train_state.model.order

    def serve():
        order._follows_barrier = False  # For the responder, this would be another thread's stack.
        if dist.get_rank():
            order.serve_while_away(order.channel.rounds)
        else:
            lookup(run.weight).bucket.gather().sum()

    with mock.patch.object(Responder, "_serve"):
        for _ in range(2):
            run.backward()
            serve()
            run.engine.step()
            serve()


def adamw_without_stem(parameters):
    return adamw(list(parameters)[2:])


def adamw_on_vectors(parameters):
    """ZenFlow selects all of a vector, which leaves the host nothing to fetch."""
    return adamw([parameter for parameter in parameters if parameter.ndim == 1])


class Scenario(NamedTuple):
    script: Callable[[Run], None]
    config: dict
    ranks: int = 2
    make_optimizer: Callable | None = adamw
    hosts: int = 1

    def record(self, folder):
        """This rank's trace."""
        with on_hosts(self.hosts), recorded_run(self.config, folder, self.make_optimizer) as run:
            self.script(run)
        return run.recorder.trace


def zenflow(stage=2, zero=None, top_level=BF16, **settings):
    zero = STATE | {"zenflow": ZENFLOW | settings} | (zero or {})
    return config_for(stage, zero=zero, **top_level)


def _by_name():
    for stage, zero in PLACEMENTS:
        name = "-".join([f"stage{stage}", *zero])
        overlapped = config_for(stage, 2, zero | {"overlap_comm": True}, **BF16)
        yield f"{name}-bf16-overlap", Scenario(train, overlapped)
        in_line = zero | {"overlap_comm": False, "stage3_prefetch_bucket_size": 0}
        yield f"{name}-fp32-async-save", Scenario(save_and_load, config_for(stage, zero=in_line))
    for stage, zero in OFFLOADS[1:]:
        name, config = "-".join([f"stage{stage}", *zero]), config_for(stage, zero=zero, **BF16)
        yield f"{name}-edits-one-rank", Scenario(read_and_edit, config, ranks=1)

    both, pageable = STATE | WEIGHTS, {"device": "cpu", "pin_memory": False}
    yield "stage2-offload-in-place", Scenario(train, config_for(2, zero=STATE))
    yield "stage1-sgd", Scenario(train, config_for(1, zero=STATE, **BF16), make_optimizer=sgd)
    for kind, zero in (("Lamb", both), ("Muon", {})):
        config = config_for(3, zero=zero, optimizer={"type": kind}, **BF16)
        yield kind, Scenario(train, config, make_optimizer=None)
    on_disk = {"device": "nvme", "nvme_path": tempfile.gettempdir()}
    for name, stage in (("offload_optimizer", 2), ("offload_param", 3)):
        yield f"nvme-{name}", Scenario(train, config_for(stage, 2, {name: on_disk}, **BF16))
    yield "pageable", Scenario(train, config_for(3, zero=dict.fromkeys(both, pageable), **BF16))
    yield "diverging", Scenario(diverge, config_for(3))
    yield "replay", Scenario(leave_a_replay, config_for(3))
    yield "evaluation", Scenario(only_evaluate, config_for(3, zero=WEIGHTS), 1, None)
    yield "hpz", Scenario(train, config_for(3, zero=both | {"zero_hpz_partition_size": 2}), 4)
    yield "mics", Scenario(train, config_for(3, zero=STATE | {"mics_shard_size": 2}), 4)
    yield "two-hosts", Scenario(train, config_for(2, **BF16), 4, hosts=2)
    yield "another-stream", Scenario(read_on_another_stream, config_for(2))
    yield "responder", Scenario(answer_from_a_thread, config_for(1, 2), 2, adamw_without_stem)
    config = config_for(1, 2, STATE, **BF16)
    yield "responder-gradients", Scenario(answer_from_a_thread, config, 2, adamw_without_stem)
    yield "responder-weights", Scenario(serve_from_a_thread, config_for(3))
    yield "responder-offloaded", Scenario(serve_from_a_thread, config_for(3, zero=both))
    yield "read", Scenario(read_across_many_shards, config_for(1), 4)
    on_host = {"activation_checkpointing": {"cpu_checkpointing": True}}
    yield "cpu-checkpointing", Scenario(train, config_for(3, **on_host))

    yield "zenflow", Scenario(train_through_windows, zenflow())
    yield "zenflow-async-save", Scenario(save_and_load, zenflow(1, top_level={}))
    yield "zenflow-state-dict", Scenario(read_pending_updates, zenflow())
    yield "zenflow-auto", Scenario(train, zenflow(3, update_interval="auto"))
    alone = {
        "in-line": zenflow(overlap_step=False, top_level={}),
        "offload_param": zenflow(3, WEIGHTS),
    }
    for name, config in alone.items():
        yield f"zenflow-{name}", Scenario(train_through_windows, config, ranks=1)
    config = zenflow(offload=True)
    yield "zenflow-device-only", Scenario(train_through_windows, config, 1, adamw_on_vectors)
    yield "zenflow-hook", Scenario(edit_gradients_in_hooks, zenflow(), ranks=1)
    yield "zenflow-getter", Scenario(read_state_during_an_upload, alone["in-line"], ranks=1)
    yield "zenflow-edits", Scenario(read_and_edit, config, ranks=1)


SCENARIOS = dict(_by_name())
