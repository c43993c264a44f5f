"""Configs from public projects. They are not ours to ship, so this skips without them."""

from pathlib import Path

import pytest

from zerocore.config.loading import review_config
from zerocore.config.survey import Outcome

CONFIGS = sorted((Path(__file__).parents[3] / "shared" / "configs").glob("*.json"))


@pytest.mark.skipif(not CONFIGS, reason="../shared/configs is absent")
def test_all_load_but_three_that_are_refused_by_name():
    errors = [error for path in CONFIGS for error in review_config(path).errors]
    assert {error.outcome for error in errors} == {Outcome.REFUSED}
    features = ["1-bit Adam", "Autotuning", "Sparse attention"]
    for text, feature in zip(sorted(error.text for error in errors), features, strict=True):
        assert text.startswith(feature)
