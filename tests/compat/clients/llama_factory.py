"""What `llamafactory-cli train` runs on each rank."""

from unittest import mock

from llamafactory.train.tuner import run_exp

from tests.compat.clients import common


@common.script()
def train(settings, stage):
    # It ends by destroying the process group, which these ranks need for the next job.
    with common.expecting_stage(stage), mock.patch("torch.distributed.destroy_process_group"):
        run_exp(settings)
