"""Lightning's Trainer and Fabric against the same scripts under DDP."""

import functools

import pytest

from tests.compat.configs import assert_same

pytestmark = pytest.mark.frameworks

each_strategy = pytest.mark.parametrize(
    "strategy", ["deepspeed_stage_2", "deepspeed_stage_3", "deepspeed_stage_3_offload"]
)


@pytest.fixture(scope="module")
def run(framework, tmp_path_factory):
    """A script's result, and the folder with its checkpoints."""

    @functools.cache
    def call(script, strategy, **changes):
        folder = tmp_path_factory.mktemp("job")
        return framework(f"lightning_jobs.{script}", strategy, folder, **changes), folder

    return call


def second_half(results):
    return [each | {"losses": each["losses"][len(each["losses"]) // 2 :]} for each in results]


@each_strategy
def test_trainer_fits_validates_and_resumes(run, strategy):
    (expected, _), (actual, folder) = run("fit", "ddp"), run("fit", strategy)
    assert expected[0]["last"][0]["loss"] < expected[0]["first"][0]["loss"]
    assert_same(actual, expected)
    resumed, _ = run("fit", strategy, resume=folder / "epoch=0.ckpt")
    assert_same(resumed, second_half(expected))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_trainer_in_bf16_stays_near_fp32(run, precision):
    (expected, _), _ = run("fit", "ddp")
    (actual, _), _ = run("fit", "deepspeed_stage_3", precision=precision)
    assert actual["losses"] != expected["losses"]
    assert actual["losses"] == pytest.approx(expected["losses"], rel=0.01)
    assert actual["last"][0] == pytest.approx(expected["last"][0], rel=0.01)


@each_strategy
def test_the_converter_writes_one_file_that_loads(framework, run, strategy, tmp_path):
    (expected, _), (_, folder) = run("fit", "ddp"), run("fit", strategy)
    file = tmp_path / "model.ckpt"
    converted = framework("lightning_jobs.convert", folder / "epoch=1.ckpt", file)
    assert_same(converted, [(each["weights"], 1) for each in expected])
    losses = framework("lightning_jobs.validate_from_one_file", file, tmp_path)
    assert_same(losses, [each["last"] for each in expected])


@each_strategy
def test_fabric_steps_saves_and_resumes(framework, run, strategy):
    (expected, _), (actual, folder) = run("fabric_loop", "ddp"), run("fabric_loop", strategy)
    assert_same(actual, expected)
    resumed = framework("lightning_jobs.fabric_loop", strategy, folder, resume=True)
    assert_same(resumed, second_half(expected))
