"""Configs from public projects. They are not ours to ship, so this skips without them."""

from pathlib import Path

import pytest
import torch.distributed as dist

import zerocore
from tests.parity import Net, adamw, batch, full_weights, seeded
from zerocore.config import read_config
from zerocore.errors import ConfigError, UnsupportedError

CONFIGS = sorted((Path(__file__).parents[3] / "shared" / "configs").glob("*.json"))

# What a caller such as Trainer fills in. Every other "auto" takes its default.
FILLED = {"train_micro_batch_size_per_gpu": 4, "total_num_steps": 1000, "lr": 1e-3}


def filled(section):
    if not isinstance(section, dict):
        return section
    return {k: FILLED.get(k, v) if v == "auto" else filled(v) for k, v in section.items()}


def exact_loss(model):
    """From the master weights, in which the smallest learning rates still show."""
    reference = Net().double()
    reference.load_state_dict(full_weights(model))
    return sum(reference(batch(rank, 0)).square().mean().item() for rank in range(2))


def train(path, folder):
    """The loss before and after four applied updates, or why the config was refused."""
    config = filled(read_config(path))
    if not config.keys() & {"train_batch_size", "train_micro_batch_size_per_gpu"}:
        config["train_micro_batch_size_per_gpu"] = 4
    if config.get("train_batch_size") == 1:  # It was written for one rank.
        config["train_batch_size"] = 2
    zero = config.get("zero_optimization")
    for section in zero.values() if isinstance(zero, dict) else ():
        if isinstance(section, dict) and "nvme_path" in section:
            section["nvme_path"] = str(folder)
    model = seeded(Net)
    optimizer = None if "optimizer" in config else adamw(model.parameters())
    try:
        engine, *_ = zerocore.initialize(model=model, optimizer=optimizer, config=config)
    except (ConfigError, UnsupportedError) as error:
        return str(error)
    if engine.gradient_accumulation_steps() > 4:
        engine.set_train_batch_size(4 * engine.train_micro_batch_size_per_gpu() * 2)
    before = exact_loss(model)
    while engine.global_steps - engine.skipped_steps < 4:
        loss = engine(batch(dist.get_rank(), 0)).float().square().mean()
        engine.backward(loss)
        engine.step()
    engine.flush()
    after = exact_loss(model)
    engine.destroy()
    return before, after


@pytest.mark.skipif(not CONFIGS, reason="../shared/configs is absent")
def test_56_train_and_four_are_refused_by_name(ranks, tmp_path):
    outcomes = {path.name: ranks(2).run(train, path, tmp_path)[0] for path in CONFIGS}
    refusals = [outcome for outcome in outcomes.values() if isinstance(outcome, str)]
    # The second is sound, but not for this toy model.
    for feature in ("1-bit Adam", "no transformers plan", "Autotuning", "Sparse attention"):
        assert sum(feature in refusal for refusal in refusals) == 1
    losses = {name: pair for name, pair in outcomes.items() if not isinstance(pair, str)}
    assert len(losses) == 56, refusals
    assert [name for name, (before, after) in losses.items() if not after < before] == []
