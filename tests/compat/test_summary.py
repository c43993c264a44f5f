import logging

import pytest

pytestmark = pytest.mark.frameworks

CONFIG = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 2},
}


def test_trainer_shows_the_start_up_summary_unless_it_is_told_to_be_quiet(clients, llama):
    (lines, level), (others, _) = clients("summary.lines_at", "passive", llama, CONFIG)
    assert "stage 2 on 2" in lines[0] and level == logging.WARNING and others == []
    assert lines[-1] == "optimizer: fused AdamW, clipping at 1"  # Trainer's schedule comes later.
    assert clients("summary.lines_at", "error", llama, CONFIG)[0] == ([], logging.ERROR)
