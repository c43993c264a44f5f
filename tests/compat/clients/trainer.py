"""Scripts that use Hugging Face's Trainer."""

import threading
from pathlib import Path

import peft
import psutil
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import zerocore
from tests.compat.clients import common
from tests.compat.clients.common import arguments, load, script, token_rows


def load_in_four_bits(folder):
    """As PEFT's guide to QLoRA at stage 3 has it: stored in the dtype of the other weights."""
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.float32,
        bnb_4bit_quant_storage=torch.float32,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)


def trainer_for(folder, config, lora=False, seen_rows=False, four_bits=False, **changes):
    args = arguments(config, **changes)  # First, or stage 3 would load the whole model.
    model = load_in_four_bits(folder) if four_bits else load(folder)
    if config and config["zero_optimization"]["stage"] == 3 and not four_bits:
        assert model.lm_head.weight.numel() == 0
    if lora:
        torch.manual_seed(0)
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
        model = peft.get_peft_model(model, settings)
    # 20 rows are five micro-batches a rank, so each epoch ends in a short window.
    rows = token_rows(20, seed=0)
    held_out = rows if seen_rows else token_rows(7, seed=1)
    return transformers.Trainer(model, args, train_dataset=rows, eval_dataset=held_out)


@script()
def train(folder, config, resume=None, save_to=None, **changes):
    """Train, evaluate and generate."""
    trainer = trainer_for(folder, config, **changes)
    trainer.train(resume_from_checkpoint=resume)
    common.check_wrapper(trainer.model_wrapped, config)
    result = common.logged(trainer, "loss", "grad_norm", "learning_rate", "eval_loss")
    result["final_loss"] = trainer.evaluate()["eval_loss"]
    # Each rank asks for another length.
    prompt = torch.tensor([[2, 3, 4 + dist.get_rank()]], device=trainer.args.device)
    result["tokens"] = trainer.model.generate(
        input_ids=prompt, max_new_tokens=2 + 2 * dist.get_rank(), do_sample=False, use_cache=True
    ).cpu()
    result["weights"] = common.weights_of(trainer.model)
    if trainer.state.best_global_step:
        result["best_step"] = trainer.state.best_global_step
    if save_to:
        trainer.save_model(save_to)
        dist.barrier()
        (file,) = Path(save_to).glob("*.safetensors")
        result["saved"] = load_file(file)
    return result


@script()
def save_with_zenflow(folder, config, save_to, lora):
    """Save through Trainer, on the first rank alone, and once more after a flush."""
    trainer = trainer_for(folder, config, lora, lr_scheduler_type="constant")
    trainer.train()
    trainer.save_model(save_to / "trainer")
    if dist.get_rank() == 0:
        trainer.model.save_pretrained(save_to / "alone")
    dist.barrier()
    trainer.model_wrapped.flush()
    trainer.save_model(save_to / "flushed")


@script()
def evaluate(folder, config):
    trainer = trainer_for(folder, config)
    prediction = trainer.predict(trainer.eval_dataset)
    if config:
        common.check_wrapper(trainer.model_wrapped, config)
    return trainer.evaluate()["eval_loss"], prediction.predictions


@script()
def train_twice(folder, config, evaluates_first):
    trainer = trainer_for(folder, config)
    if evaluates_first:
        trainer.evaluate()
    trainer.train()
    trainer.train()
    common.check_wrapper(trainer.model_wrapped, config)
    result = common.logged(trainer, "loss", "grad_norm", "learning_rate")
    return result, trainer.evaluate()["eval_loss"], common.weights_of(trainer.model)


@script()
def load_with_other_sizes(folder, config, **options):
    """The weights of a model whose saved vocabulary is smaller, or the error that it gives."""
    args = arguments(config)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, vocab_size=40, **options)
    except RuntimeError as error:
        return str(error)
    weights = common.weights_of(model)
    transformers.Trainer(model, args, train_dataset=token_rows(20, seed=0)).train()
    return weights


@script()
def resize_embeddings(folder, config):
    args = arguments(config)
    model = load(folder)
    model.resize_token_embeddings(40)
    start = common.weights_of(model)["model.embed_tokens.weight"]
    transformers.Trainer(model, args, train_dataset=token_rows(20, seed=0)).train()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return start, common.weights_of(model)["model.embed_tokens.weight"]


@script()
def memory_of_loading(folder, config):
    """The most that `from_pretrained` adds to this rank's memory, apart from mapped files."""
    process, done = psutil.Process(), threading.Event()

    def in_use():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def sample():
        while not done.wait(0.001):
            samples.append(in_use())

    args = arguments(config)
    zerocore.get_accelerator().empty_cache()
    samples = [in_use()]
    sampler = threading.Thread(target=sample)
    sampler.start()
    model = load(folder)
    samples.append(in_use())
    done.set()
    sampler.join()
    del args, model
    return max(samples) - samples[0]
