"""NVMe offload gives the results of no offload, with all that an engine can do."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist

import zerocore
from tests.nvme.disks import BOTH, LAYOUTS, config_on
from tests.parity import (
    Net,
    adamw,
    check_parity,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    sgd,
    train_engine,
)
from tests.ranks import logged
from zerocore import utils
from zerocore.memory.live import memory_report
from zerocore.optim.lion import Lion

BF16 = {"bf16": {"enabled": True}}
# Without clipping, since the norm is added up in another order.
PRECISIONS = [
    {},
    BF16,
    {"fp16": {"enabled": True, "loss_scale": 64}},
    {**BF16, "data_types": {"optimizer_state_dtype": "int8"}},
    {
        "bf16": {
            "enabled": True,
            "bf16_master_weights_and_grads": True,
            "bf16_optimizer_states": True,
        }
    },
]


def train(config, make_optimizer=adamw, between=lambda engine, step: None, steps=3):
    """The losses, what `between` saw, and the final weights."""
    model, history = seeded(Net), []
    with engine_for(model, config | {"gradient_clipping": 0}, make_optimizer) as engine:
        for step in range(steps):
            history += (
                train_engine(engine, plain_loss, 1, first_step=step)[0],
                between(engine, step),
            )
        return history, full_weights(model)


def assert_as_without_offload(folder, layout, *arguments, zero=None, **top_level):
    actual = train(config_on(folder, *layout, zero=zero, **top_level), *arguments)
    expected = train(config_for(layout[0], zero=zero, **top_level), *arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_equals_pytorch(ranks, tmp_path, layout):
    for size, optimizer, gas, same_host in [(1, sgd, 1, True), (3, adamw, 2, False)]:
        config = config_on(tmp_path, *layout, gas, same_host_transport=same_host)
        ranks(size).run(check_parity, Net, config, make_optimizer=optimizer)


@pytest.mark.parametrize("layout", [LAYOUTS[1], *LAYOUTS[4:]], ids=str)
def test_every_precision_has_the_bits_of_no_offload(ranks, tmp_path, layout):
    def check():
        for precision in PRECISIONS:
            assert_as_without_offload(tmp_path, layout, **precision)

    ranks(2).run(check)


def test_long_tiles_of_hpz_shards_after_zero_init(ranks, tmp_path):
    """Tiles of several blocks, which do not begin on one."""

    def wide():
        return torch.nn.Sequential(torch.nn.Linear(8, 1501), torch.nn.Linear(1501, 7))

    def check():
        zero = {"zero_hpz_partition_size": 2, "sub_group_size": 1100, "reduce_bucket_size": 10**6}
        config = config_on(tmp_path, *BOTH, 2, zero)

        def sharded():
            with zerocore.zero.Init(config=config):
                return wide()

        models = iter([wide, sharded])
        check_parity(lambda: next(models)(), config, make_optimizer=adamw)

    ranks(4).run(check)


@pytest.mark.parametrize("layout", [LAYOUTS[1], BOTH], ids=str)
def test_the_state_of_other_optimizers_is_on_the_disk(ranks, tmp_path, layout):
    def in_memory(engine, step):
        if engine.zero_offload_optimizer():
            report = memory_report(engine.train_state.model)
            assert report.disk.optimizer and not report.host.total and not report.device.optimizer

    def check():
        for make, precision in [
            (partial(torch.optim.Adam, amsgrad=True), {}),
            (torch.optim.Adagrad, BF16),
            (torch.optim.NAdam, {}),
            (Lion, BF16),
        ]:
            actual = train(config_on(tmp_path, *layout, **precision), make, in_memory)
            torch.testing.assert_close(actual, train(config_for(layout[0], **precision), make))
        for precision in ({}, BF16):
            muon = {"optimizer": {"type": "Muon"}, **precision}
            assert_as_without_offload(tmp_path, layout, None, in_memory, **muon)

    ranks(2).run(check)


def test_momentum_that_is_switched_on_later(ranks, tmp_path):
    def switch_on(engine, step):
        engine.optimizer.param_groups[0]["momentum"] = 0.9

    plain_sgd = partial(torch.optim.SGD, lr=0.1)
    ranks(2).run(assert_as_without_offload, tmp_path, BOTH, plain_sgd, switch_on)


def test_what_needs_its_state_in_memory_says_so_and_uses_the_host(ranks, tmp_path):
    def check():
        with logged() as messages:
            assert_as_without_offload(tmp_path, BOTH, torch.optim.Adafactor)
            zenflow = {"zenflow": {"update_interval": 2}}
            actual = train(config_on(tmp_path, *BOTH, zero=zenflow))
        expected = train(config_on(tmp_path, 3, "cpu", "cpu", zero=zenflow))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return "\n".join(messages)

    said = ranks(2).run(check)[0]
    assert 'acts as "cpu": Adafactor' in said and 'acts as "cpu", since ZenFlow' in said


def read_and_edit(engine, step):
    """Everything that a script can do to state between and within steps."""
    model, seen = engine.module, []
    weight, other = model.blocks[0].up.weight, model.blocks[1].down.weight
    key = next(key for key in engine.optimizer.state[weight] if key != "step")
    seen.append(utils.safe_get_full_optimizer_state(weight, key))
    utils.safe_set_full_optimizer_state(weight, seen[-1] / 2, key)
    utils.safe_set_full_fp32_param(weight, utils.safe_get_full_fp32_param(weight) * 0.9)
    utils.safe_set_local_fp32_param(other, utils.safe_get_local_fp32_param(other) * 1.1)
    engine.optimizer.state[other][key].mul_(2)
    seen.append(copy.deepcopy(engine.optimizer.state[other][key]))
    with zerocore.zero.GatheredParameters(model.head.weight, modifier_rank=0), torch.no_grad():
        model.head.weight.fill_(0.25)
    if hasattr(other, "ds_tensor"):
        model.stem.weight.ds_tensor.data.zero_()
        model.stem.bias.ds_tensor.data = model.stem.bias.ds_tensor * 0 + 1

    torch.save(engine.optimizer.state_dict(), saved := io.BytesIO())
    engine.backward(plain_loss(engine, dist.get_rank(), 9))
    seen += utils.safe_get_full_grad(weight), other.grad.norm(), other.grad.clone()
    utils.safe_set_full_grad(weight, seen[-3] * 2)
    other.grad.clamp_(-0.01, 0.01)
    model.head.bias.grad = None
    engine.step()
    if step == 1:
        engine.optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))

    engine.offload_states()
    engine.reload_states()
    with torch.inference_mode():
        seen += plain_loss(engine, 0, 0), dict(engine.stream_weights())
        seen.append(utils.safe_get_local_fp32_param(other))
    model.blocks[2].requires_grad_(step != 0)
    if step == 0:  # A rebuild.
        model.extra = torch.nn.Parameter(torch.ones(5))
        engine.optimizer.add_param_group({"params": [model.extra]})
    return seen


@pytest.mark.parametrize("layout", [LAYOUTS[0], *LAYOUTS[4:]], ids=str)
def test_state_access_and_edits(ranks, tmp_path, layout):
    for size, make, precision in [(2, adamw, PRECISIONS[3]), (2, adamw, {}), (1, sgd, BF16)]:
        arguments = tmp_path, layout, make, read_and_edit
        ranks(size).run(assert_as_without_offload, *arguments, **precision)


def test_an_overflow_is_skipped(ranks, tmp_path):
    def overflow(engine, step):
        engine.backward(plain_loss(engine, 0, 0) * (torch.inf if dist.get_rank() else 1))
        engine.step()
        assert engine.skipped_steps == step + 1

    ranks(2).run(assert_as_without_offload, tmp_path, BOTH, adamw, overflow)


def test_max_in_cpu_keeps_some_shards_on_the_host(ranks, tmp_path):
    def check():
        config = config_on(tmp_path, *BOTH)
        config["zero_optimization"]["offload_param"]["max_in_cpu"] = 200
        with engine_for(seeded(Net), config, adamw) as engine:
            report = memory_report(engine.train_state.model)
            assert 100 < report.host.weights / 4 <= 200 and report.disk.weights
        check_parity(Net, config, make_optimizer=adamw)

    ranks(2).run(check)


@pytest.mark.parametrize(
    ("make", "precision"),
    [(adamw, {}), (adamw, PRECISIONS[3]), (sgd, BF16)],
    ids=["fp32", "8-bit", "sgd"],
)
def test_checkpoints_are_the_ordinary_ones(ranks, tmp_path, make, precision):
    disk, saves = tmp_path / "disk", tmp_path / "saves"

    def state_of(engine):
        parameters = list(engine.module.parameters())
        key = "exp_avg_sq" if make is adamw else "momentum_buffer"
        return full_weights(engine.module), [
            utils.safe_get_full_optimizer_state(each, key) for each in parameters
        ]

    def save():
        config = config_on(disk, *BOTH, 2, **precision)
        with engine_for(seeded(Net), config, make) as engine:
            train_engine(engine, plain_loss, 2)
            engine.backward(plain_loss(engine, dist.get_rank(), 0))  # Half a window.
            engine.step()
            saved = state_of(engine)
            saving = engine.save_checkpoint(saves, "a", async_save=True)
            losses = train_engine(engine, plain_loss, 1, first_step=2)[0], state_of(engine)
            saving.wait()
            engine.load_checkpoint(saves, "a")
            resumed = train_engine(engine, plain_loss, 1, first_step=2)[0], state_of(engine)
            torch.testing.assert_close(resumed, losses, rtol=0, atol=0)
        return saved

    def load(config, tag, expected):
        with engine_for(Net(), config, make) as engine, logged():
            engine.load_checkpoint(saves, tag)
            torch.testing.assert_close(state_of(engine), expected, rtol=0, atol=0)
            engine.save_checkpoint(saves, f"{tag}+")

    saved = ranks(2).run(save)[0]
    ranks(3).run(load, config_for(2, **precision), "a", saved)
    ranks(1).run(load, config_on(disk, 1, "nvme", "none", **precision), "a+", saved)
