"""A tiny model and its data, and a clean slate for each script. All of this runs on the ranks."""

import contextlib
import copy
import os
import tempfile
from unittest import mock

import datasets
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import zerocore

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(30))]
ON_CPU = zerocore.get_accelerator().name == "cpu"

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()


def save_llama(folder, hidden_size=16, layers=2, tied=True):
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=len(WORDS),
            hidden_size=hidden_size,
            intermediate_size=2 * hidden_size,
            num_hidden_layers=layers,
            num_attention_heads=2,
            initializer_range=0.2,
            tie_word_embeddings=tied,
            pad_token_id=0,
            eos_token_id=1,
            bos_token_id=None,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>"
        ).save_pretrained(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def token_rows(count, seed):
    """Rows with different numbers of labels, so that micro-batches weigh differently."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(2, len(WORDS), (count, 8), generator=generator).tolist()
    return [
        {"input_ids": row, "labels": [-100] * (index % 5) + row[index % 5 :]}
        for index, row in enumerate(rows)
    ]


@contextlib.contextmanager
def script():
    """A block that, like a new process, finds nothing left of an earlier script."""
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # It outlasts ms-swift's job on one rank.
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()


def arguments(config, kind=transformers.TrainingArguments, **changes):
    settings = {
        "output_dir": tempfile.gettempdir(),
        "deepspeed": copy.deepcopy(config),
        "use_cpu": ON_CPU,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # Or Adam would turn a rounding error into a full step.
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "ddp_find_unused_parameters": False,
    }
    return kind(**settings | changes)


def logged(trainer, *keys):
    """The values that the trainer logged under each key."""
    history = trainer.state.log_history
    return {key: [float(entry[key]) for entry in history if key in entry] for key in keys}


def weights_of(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(model.parameters()):
        return {name: p.detach().float().cpu().clone() for name, p in model.named_parameters()}


@contextlib.contextmanager
def expecting_stage(stage):
    """As `check_wrapper`, for a framework that keeps its trainer to itself. None stands for DDP."""
    stages, initialize = [], zerocore.initialize

    def note(*args, **kwargs):
        results = initialize(*args, **kwargs)
        if results[1] is not None:
            stages.append(results[0].zero_optimization_stage())
        return results

    with mock.patch.object(zerocore, "initialize", note):
        yield
    assert set(stages) == {stage} - {None}, stages


def check_wrapper(model, config):
    """So that no comparison is between DDP and DDP."""
    if config is None:
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel), type(model)
    else:
        assert type(model) is zerocore.Engine, type(model)
        assert model.zero_optimization_stage() == config["zero_optimization"]["stage"]
