"""Plans with adapters and other optimizers, against what a real engine holds."""

import json

import pytest
import torch
from torch import nn

from tests.parity import engine_for
from zerocore.cli.main import main as run_command
from zerocore.errors import UsageError
from zerocore.memory import plan

WIDTH = 512
SETTINGS = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WIDTH, WIDTH)
        self.blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(5)))

    def forward(self, input_ids):
        return self.blocks(self.embed(input_ids)).mean()


def planned(settings=SETTINGS, **options):
    return plan(Layers, {"input_ids": 4}, settings, ranks=2, device="cpu", **options)


def held(settings, make_model=Layers, make_optimizer=torch.optim.AdamW):
    with engine_for(make_model(), settings, make_optimizer) as engine:
        engine.backward(engine(torch.arange(4)[None]))
        engine.step()
        return engine.memory_report().device


def test_lora_counts_what_a_real_run_holds(ranks):
    def with_lora():
        import peft

        settings = peft.LoraConfig(r=16, target_modules="all-linear")
        return peft.inject_adapter_in_model(settings, Layers())

    real, predicted = ranks(2).run(held, SETTINGS, with_lora)[0], planned(lora=16)
    assert predicted.device.weights == pytest.approx(real.weights, rel=0.01)
    assert predicted.device.optimizer == pytest.approx(real.optimizer, rel=0.01)
    assert "81,920 of them trained" in predicted.job


def test_four_bits_take_half_a_byte_and_a_scale():
    plain, narrow = planned(lora=4), planned(lora=4, load_in_4bit=True)
    saved = plain.device.weights - narrow.device.weights
    assert saved == pytest.approx(5 * WIDTH**2 * (4 - 0.5 - 4 / 64), rel=0.01)
    assert narrow.trace_error is None


@pytest.mark.parametrize("name", ["adamw_8bit", "torch.optim:Adafactor", "sgd", "Muon"])
def test_the_optimizer_counts_what_a_real_run_holds(ranks, name):
    def make(parameters):
        import bitsandbytes

        kinds = {"adamw_8bit": bitsandbytes.optim.AdamW8bit, "sgd": torch.optim.SGD}
        return kinds.get(name, torch.optim.Adafactor)(parameters)

    settings = SETTINGS | ({"optimizer": {"type": name}} if name == "Muon" else {})
    real = ranks(2).run(held, settings, Layers, None if name == "Muon" else make)
    predicted = planned(settings, optimizer=None if name == "Muon" else name).device
    mean = sum(each.optimizer for each in real) / 2
    assert predicted.optimizer == pytest.approx(mean, rel=0.01)


def test_whole_parameters_count_in_the_update(capsys):
    model = f"{__name__}:Layers"
    run_command(["plan", model, "--input", "4", "--optimizer", "torch.optim:Adafactor", "--json"])
    assert json.loads(capsys.readouterr().out)["peak_phase"] == "backward"
    result = planned(optimizer="torch.optim:Adafactor")
    assert result.device.total >= result.device.weights + 12 * 3 * WIDTH**2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora": 0}, "Use 1 or more"),
        ({"load_in_4bit": True}, "rank of the LoRA"),
        ({"optimizer": "adamw_9bit"}, "adamw_8bit"),
        ({"optimizer": "torch.optim:Nothing"}, "cannot be imported"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(UsageError, match=message):
        planned(**options)
