import pytest

from zerocore.config import load_config
from zerocore.step.loss_scale import LossScaler


def scales(events, **fp16):
    section = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 2} | fp16
    scaler = LossScaler.from_config(load_config({"fp16": section}))
    history = []
    for event in events:
        scaler.update(overflow=event == "x")
        history.append(scaler.scale)
    return history


@pytest.mark.parametrize(
    ("events", "options", "expected"),
    [
        ("xxx", {}, [8, 4, 2]),
        ("x.x", {}, [8, 8, 4]),
        ("x.x", {"consecutive_hysteresis": True}, [8, 8, 8]),
        ("x...xx", {}, [8, 8, 8, 16, 16, 8]),
        ("..x...", {"hysteresis": 1}, [8, 8, 4, 4, 4, 8]),
        ("xxx", {"hysteresis": 1, "min_loss_scale": 3}, [4, 3, 3]),
        ("xx....", {"loss_scale": 32}, [32] * 6),
    ],
)
def test_transitions(events, options, expected):
    assert scales(events, **options) == expected


@pytest.mark.parametrize(("dtype", "scale"), [("float16", 2**16), ("bfloat16", 1)])
def test_autocast_scales_only_fp16(dtype, scale):
    config = load_config({"torch_autocast": {"enabled": True, "dtype": dtype}})
    assert LossScaler.from_config(config).scale == scale
