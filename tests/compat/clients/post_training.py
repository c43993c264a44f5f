"""Scripts that use TRL's trainers."""

import datasets
import torch
import transformers
import trl

from tests.compat.clients import common


def phrases(seed, count=16):
    rows = common.token_rows(count, seed)
    return [
        "".join(f" {common.WORDS[token]}" for token in row["input_ids"][: 3 + index % 4])
        for index, row in enumerate(rows)
    ]


def finish(trainer, config, *keys):
    trainer.train()
    common.check_wrapper(trainer.model_wrapped, config)
    result = common.logged(trainer, "loss", "grad_norm", *keys)
    assert all(result.values()), result  # Or the comparison would be of empty lists.
    return result | {"weights": common.weights_of(trainer.model)}


def parts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return {"model": common.load(folder), "processing_class": tokenizer}


@common.script()
def sft(folder, config):
    args = common.arguments(config, trl.SFTConfig)
    data = datasets.Dataset.from_dict({"prompt": phrases(0), "completion": phrases(1)})
    trainer = trl.SFTTrainer(args=args, train_dataset=data, **parts(folder))
    return finish(trainer, config, "entropy")


@common.script()
def dpo(folder, config):
    args = common.arguments(config, trl.DPOConfig)
    columns = {"prompt": phrases(0), "chosen": phrases(1), "rejected": phrases(2)}
    trainer = trl.DPOTrainer(
        ref_model=common.load(folder),
        args=args,
        train_dataset=datasets.Dataset.from_dict(columns),
        **parts(folder),
    )
    return finish(trainer, config, "rewards/margins")


@common.script()
def grpo(folder, config):
    """It samples from the model between steps, with all weights gathered."""

    def reward(completion_ids, **_):
        return [float(sum(tokens)) for tokens in completion_ids]

    args = common.arguments(
        config, trl.GRPOConfig, num_generations=2, max_completion_length=3, max_steps=2
    )
    data = datasets.Dataset.from_dict({"prompt": phrases(0)})
    trainer = trl.GRPOTrainer(reward_funcs=reward, args=args, train_dataset=data, **parts(folder))
    torch.manual_seed(trainer.accelerator.process_index)
    return finish(trainer, config, "reward")
