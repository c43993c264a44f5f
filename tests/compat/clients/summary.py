"""A Trainer that brings its own optimizer and schedule."""

import logging

import transformers

from tests.compat.clients import common
from tests.ranks import logged


def lines_at(log_level, folder, config):
    with common.script(), logged(logging.INFO) as lines:
        args = common.arguments(config, max_steps=1, log_level=log_level)
        rows = common.token_rows(16, 0)
        transformers.Trainer(common.load(folder), args, train_dataset=rows).train()
        level = logging.getLogger("zerocore").level
    transformers.logging.set_verbosity_warning()
    return lines, level
