"""Random scripts give PyTorch's result. Set ZEROCORE_TEST_SCRIPTS to a number to try more."""

import os

import pytest

from tests.scripts.random_scripts import check_random_script


@pytest.mark.parametrize("number", range(int(os.environ.get("ZEROCORE_TEST_SCRIPTS", "30"))))
def test_a_random_script(ranks, tmp_path, number):
    ranks(3 if number % 3 == 0 else 2).run(check_random_script, number, tmp_path)
