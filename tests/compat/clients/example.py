"""The FLAN-T5 example, on a tiny model of the same kind."""

import runpy
from pathlib import Path

import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models

from tests.compat.clients import common, families

EXAMPLE = Path(__file__).parents[3] / "examples" / "flan_t5"


def save_model(folder):
    families.save("t5", folder)
    if dist.get_rank() == 0:
        symbols = ["<pad>", "</s>", "?", *"0123456789-"]
        letters = models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [], unk_token="?")
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(letters), pad_token="<pad>", eos_token="</s>"
        ).save_pretrained(folder)


@common.script()
def run(flags):
    flags = [*flags, "--deepspeed", EXAMPLE / "ds_config.json", "--use_cpu", common.ON_CPU]
    return runpy.run_path(str(EXAMPLE / "train.py"))["main"](list(map(str, flags)))
