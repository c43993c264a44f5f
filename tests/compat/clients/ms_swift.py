"""What `swift sft` and `swift rlhf` run on each rank."""

from swift.pipelines import rlhf_main, sft_main

from tests.compat.clients import common


@common.script()
def train(command, flags, stage):
    with common.expecting_stage(stage):
        {"sft": sft_main, "rlhf": rlhf_main}[command](flags)
