import json

import pytest

from zerocore.cli.check import main


@pytest.fixture
def check(tmp_path, capsys):
    def run(config, *options):
        path = tmp_path / "config.json"
        path.write_text(config if isinstance(config, str) else json.dumps(config))
        return main([str(path), *options]), "".join(capsys.readouterr())

    return run


def test_each_key_gets_a_line_and_auto_is_accepted(check):
    code, output = check(
        {
            "train_batch_size": "auto",
            "zero_optimization": {"stage": 2, "reduce_scatter": True, "stag": "[red]"},
            "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
            "amp": {"enabled": False},
        }
    )
    assert code == 0
    assert [line.split()[:2] for line in output.split("\n\n")[0].splitlines()] == [
        ["auto", "train_batch_size"],
        ["works", "zero_optimization.stage"],
        ["hint", "zero_optimization.reduce_scatter"],
        ["unknown", "zero_optimization.stag"],
        ["works", "scheduler.type"],
        ["auto", "scheduler.params.total_num_steps"],
        ["off", "amp"],
    ]
    assert '"[red]"' in output
    assert "can be used. Errors: 0. Warnings: 1." in output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"autotuning": {"enabled": True}}, "refused   autotuning"),
        ({"zero_optimization": {"stage": 4}}, "invalid   zero_optimization.stage = 4"),
        ({"strict": True, "xyz": 1}, "unknown   xyz"),
        ({"optimizer": {"type": "AdamV"}}, "Did you mean Adam"),
        ({"optimizer": {"type": "RMSprop", "params": {"beta": 1}}}, "no such argument"),
        ({"scheduler": {"type": "WarmupCosineLR"}}, "invalid   scheduler.params.total_num_steps"),
        ({"train_batch_size": 6, "gradient_accumulation_steps": 4}, "multiple of 4"),
        ('{"a": }', "line 1, column 7"),
    ],
)
def test_a_config_that_cannot_be_used_exits_with_1(check, config, message):
    code, output = check(config)
    assert code == 1
    assert message in output


def test_batch_sizes_are_checked_for_a_number_of_ranks(check):
    config = {
        "train_batch_size": 24,
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 3,
    }
    code, output = check(config)
    assert code == 0
    assert "x ranks 4." in output
    assert check(config, "--ranks", "4")[0] == 0
    assert check(config, "--ranks", "2")[0] == 1
