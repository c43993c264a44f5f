"""What `swift sft` and `swift rlhf` run on each rank."""

import torch
from swift.pipelines import rlhf_main, sft_main
from swift.rewards import ORM, orms

from tests.compat.clients import common


class TokenSum(ORM):
    def __call__(self, completions, response_token_ids, **_):
        return [float(torch.tensor(tokens).sum()) for tokens in response_token_ids]


orms["token_sum"] = TokenSum


@common.script()
def train(command, flags, stage):
    with common.expecting_stage(stage):
        {"sft": sft_main, "rlhf": rlhf_main}[command](flags)
