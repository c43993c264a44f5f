"""Scripts that use TRL's trainers."""

from unittest import mock

import datasets
import torch
import transformers
import trl
from trl.models.utils import prepare_deepspeed, unwrap_model_for_generation

from tests.compat.clients import common
from zerocore.zero.bucket import Bucket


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


def grpo_trainer(folder, config):
    """It samples from the model between steps, with all weights gathered."""

    def reward(completion_ids, **_):
        return [float(sum(tokens)) for tokens in completion_ids]

    args = common.arguments(
        config, trl.GRPOConfig, num_generations=2, max_completion_length=3, max_steps=2
    )
    data = datasets.Dataset.from_dict({"prompt": phrases(0)})
    trainer = trl.GRPOTrainer(reward_funcs=reward, args=args, train_dataset=data, **parts(folder))
    torch.manual_seed(trainer.accelerator.process_index)
    return trainer


@common.script()
def grpo(folder, config):
    return finish(grpo_trainer(folder, config), config, "reward")


@common.script()
def generate_without_an_optimizer(folder, config):
    """GRPO's evaluation, and a teacher's tokens with the all-gathers that they took."""
    trainer = grpo_trainer(folder, config)
    reward = trainer.evaluate(trainer.train_dataset)["eval_reward"]
    accelerator, teacher = trainer.accelerator, common.load(folder).to(trainer.args.device)
    if config:
        teacher = prepare_deepspeed(teacher, accelerator)
        for engine in (trainer.model_wrapped, teacher):
            common.check_wrapper(engine, config)
            assert engine.train_state.optimizer is None
    rank, launch = accelerator.process_index, Bucket._launch_all_gather
    prompt = torch.tensor([[2, 3, 4 + rank]], device=trainer.args.device)
    with (
        mock.patch.object(Bucket, "_launch_all_gather", autospec=True, side_effect=launch) as count,
        unwrap_model_for_generation(teacher, accelerator) as model,
    ):
        before = count.call_count
        tokens = model.generate(prompt, max_new_tokens=2 + 2 * rank, do_sample=False)
        all_gathers = before, count.call_count - before
    with torch.no_grad():
        return (reward, tokens.cpu(), teacher(prompt).logits.cpu()), all_gathers
