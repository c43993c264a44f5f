"""16-bit training equals PyTorch with hand-kept fp32 masters."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import (
    PLACEMENTS,
    STAGES,
    Net,
    adamw,
    batch,
    check_parity,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    train_engine,
    train_reference,
)
from zerocore.utils import safe_get_full_grad


def mixed_precision_reference(model, scale, steps, gas):
    """Gradients come from the 16-bit model; they add up, and are applied, in fp32."""
    masters = copy.deepcopy(model).float()
    optimizer, size, norms = adamw(masters.parameters()), dist.get_world_size(), []
    pairs = list(zip(model.parameters(), masters.parameters(), strict=True))
    for step in range(steps):
        for _, master in pairs:
            master.grad = torch.zeros_like(master)
        for index in range(step * gas, (step + 1) * gas):
            for rank in range(size):
                (plain_loss(model, rank, index) * scale).backward()
                for parameter, master in pairs:
                    master.grad += parameter.grad.float() / (scale * size * gas)
                model.zero_grad()
        norms.append(nn.utils.clip_grad_norm_(masters.parameters(), 1.0).item())
        optimizer.step()
        model.load_state_dict(masters.state_dict())
    return norms, {name: master.detach() for name, master in masters.named_parameters()}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("stage", STAGES)
def test_equals_fp32_masters(ranks, stage, precision):
    def check():
        dtype, scale = (torch.bfloat16, 1) if precision == "bf16" else (torch.float16, 1024)
        section = {"enabled": True} | ({"loss_scale": scale} if precision == "fp16" else {})
        config = config_for(stage, 2, communication_data_type="fp32", **{precision: section})
        expected = mixed_precision_reference(seeded(Net).to(dtype), scale, steps=1, gas=2)
        with engine_for(seeded(Net), config, adamw) as engine:
            _, norms = train_engine(engine, plain_loss, steps=1)
            torch.testing.assert_close((norms, full_weights(engine.module)), expected)
            assert {parameter.dtype for parameter in engine.parameters()} == {dtype}

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_accumulation_and_wire_dtypes_take_effect(ranks, stage):
    def summed(values, **options):
        layer = nn.Linear(1, 1, bias=False)
        with engine_for(layer, config_for(stage, len(values), **options)) as engine:
            for position, value in enumerate(values):
                x = torch.tensor([value], dtype=layer.weight.dtype)
                engine.backward(engine(x).sum(), scale_wrt_gas=False)
                if position + 1 < len(values):
                    engine.step()
            return safe_get_full_grad(layer.weight).item()

    def check():
        bf16 = {"bf16": {"enabled": True}, "communication_data_type": "fp32"}
        assert summed([256, 0.5, 0.5], **bf16) == 257
        assert summed([256, 0.5, 0.5], **bf16, data_types={"grad_accum_dtype": "bf16"}) == 256
        # As in PyTorch, where they wait in 16 bits on their rank.
        assert summed([256, 0.5, 0.5], bf16={"enabled": True}) == (256 if stage < 2 else 257)
        in_fp32 = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
        assert summed([256, 0.5, 0.5, 0.5, 0.5], **in_fp32) == 258
        narrower = {"bf16": {"enabled": True}, "communication_data_type": "fp16"}
        assert stage > 1 or summed([2**-25] * 4, **narrower) == 2**-23
        assert summed([257.0]) == 257
        assert summed([257.0], communication_data_type="bf16") == 256

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("outer", [False, True])
def test_autocast(ranks, stage, outer):
    def loss_under_autocast(model, rank, index):
        with torch.autocast(batch(0, 0).device.type, torch.bfloat16):
            return plain_loss(model, rank, index)

    def check():
        reference = seeded(Net)
        expected = train_reference(reference, loss_under_autocast, adamw(reference.parameters()), 1)
        autocast = {"enabled": not outer, "dtype": "bfloat16"}
        with engine_for(seeded(Net), config_for(stage, torch_autocast=autocast), adamw) as engine:
            assert engine(batch(0, 0)).dtype == (torch.float32 if outer else torch.bfloat16)
            actual = train_engine(engine, loss_under_autocast if outer else plain_loss, 1)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)

    ranks(2).run(check)


def test_fp16_auto_cast_halves_positional_inputs(ranks):
    class Spy(nn.Linear):
        def forward(self, nested, ids, keyword):
            return nested["x"][0].dtype, ids.dtype, keyword.dtype

    def check():
        config = config_for(1, fp16={"enabled": True, "auto_cast": True})
        with engine_for(Spy(1, 1), config) as engine:
            x = torch.ones(1)
            return engine({"x": [x]}, x.long(), keyword=x)

    assert ranks(1).run(check) == [(torch.float16, torch.int64, torch.float32)]


class AdapterOnBase(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = Net().bfloat16().requires_grad_(False)
        self.adapter = nn.Linear(3, 3)

    def forward(self, x):
        return self.adapter(self.base(x).float())


@pytest.mark.parametrize("stage", STAGES)
def test_fp32_adapter_on_a_bf16_base(ranks, stage):
    ranks(3).run(check_parity, AdapterOnBase, config_for(stage))


@pytest.mark.parametrize("stage", STAGES)
def test_buffers_keep_their_bits(ranks, stage):
    def check(**options):
        model = Net()
        model.register_buffer("fine", torch.tensor([1 + 2**-20]))
        model.register_buffer("count", torch.tensor([2**40 + 1]))
        model.register_buffer("passing", torch.tensor([1e-30]), persistent=False)
        before = copy.deepcopy(dict(model.named_buffers()))
        with engine_for(model, config_for(stage, bf16={"enabled": True}, **options)) as engine:
            train_engine(engine, plain_loss, 1)
        if options:
            assert (model.fine.dtype, model.count.dtype) == (torch.bfloat16, torch.int64)
        else:
            torch.testing.assert_close(dict(model.named_buffers()), before, rtol=0, atol=0)

    ranks(2).run(check)
    ranks(2).run(check, data_types={"buffer_dtype": "bf16"})


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_loaded_and_edited_weights_survive_the_next_step(ranks, stage, zero, bf16):
    def check():
        model, config = seeded(Net), config_for(stage, zero=zero, bf16={"enabled": bf16})
        with engine_for(model, config, lambda p: torch.optim.Adam(p, lr=0)) as engine:
            train_engine(engine, plain_loss, 1)
            torch.manual_seed(1)
            expected = {
                name: value.bfloat16().float() for name, value in Net().state_dict().items()
            }
            model.load_state_dict(expected)
            with zerocore.zero.GatheredParameters(model.parameters(), modifier_rank=0):
                model.stem.weight.data.neg_()
                model.head.bias.data = torch.ones_like(model.head.bias)
            expected["stem.weight"].neg_()
            expected["head.bias"].fill_(1)
            train_engine(engine, plain_loss, 1)
            actual = {name: value.bfloat16().float() for name, value in full_weights(model).items()}
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [1, 3])
def test_batch_norm_trains_in_bf16(ranks, stage):
    def check():
        model = nn.Sequential(Net(), nn.BatchNorm1d(3))
        with engine_for(model, config_for(stage, bf16={"enabled": True})) as engine:
            losses, _ = train_engine(engine, plain_loss, 3)
            assert losses[2] < losses[0] and model[1].running_mean.dtype == torch.float32

    ranks(2).run(check)
