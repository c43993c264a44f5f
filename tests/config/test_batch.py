import pytest

from zerocore.config import load_config, resolve_batch_sizes
from zerocore.errors import ConfigError

KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def on_two_ranks(*sizes):
    return resolve_batch_sizes(load_config(dict(zip(KEYS, sizes, strict=True))), 2)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((24, 4, 3), (24, 4, 3)),
        ((None, 4, 3), (24, 4, 3)),
        ((24, "auto", 3), (24, 4, 3)),
        ((24, 4, None), (24, 4, 3)),
        ((24, None, None), (24, 12, 1)),
        ((None, 4, None), (8, 4, 1)),
    ],
)
def test_missing_sizes_follow_from_the_others(given, expected):
    sizes = on_two_ranks(*given)
    assert (sizes.total, sizes.micro, sizes.accumulation_steps) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((48, 4, 3), r"is 48, but .*\(4\) x .*\(3\) x .*\(2\) is 24"),
        ((20, 4, None), "multiple of 8, such as 24"),
        ((1, None, None), "multiple of 2, such as 2"),
        ((4, None, 3), "multiple of 6"),
        (("auto", "auto", 3), "needs train_micro_batch_size_per_gpu or train_batch_size"),
    ],
)
def test_sizes_that_do_not_fit(given, message):
    with pytest.raises(ConfigError, match=message):
        on_two_ranks(*given)
