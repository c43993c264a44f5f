"""Trainer with sequence or tensor parallelism, and the plain loop that it must equal."""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig, PartialState
from safetensors.torch import load_file

from tests.compat.clients.common import (
    ON_CPU,
    arguments,
    load,
    logged,
    script,
    token_rows,
    weights_of,
)

ROWS = [{key: row[key][:7] for key in row} for row in token_rows(8, seed=0)]
STEPS = 6  # Into a second epoch.


@script()
def train(folder, config, output, sequence=1, resume=None, gas=1):
    parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=2) if sequence > 1 else None
    args = arguments(
        config,
        output_dir=str(output),
        parallelism_config=parallelism,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        gradient_accumulation_steps=gas,
        weight_decay=0.0,
        max_steps=STEPS,
        save_strategy="steps",
        save_steps=3,
    )
    trainer = transformers.Trainer(load(folder), args, train_dataset=ROWS, eval_dataset=ROWS[:4])
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(output / "final")
    dist.barrier()
    result = logged(trainer, "loss", "grad_norm")
    result["weights"] = load_file(Path(output) / "final/model.safetensors")
    return result | {"eval_loss": trainer.evaluate()["eval_loss"]}


@script()
def accelerate_loop(folder, config):
    PartialState(cpu=ON_CPU)
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config, gradient_clipping=0.5),
        parallelism_config=ParallelismConfig(sp_backend="deepspeed", sp_size=2),
    )
    model = load(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0)
    loader = torch.utils.data.DataLoader(ROWS, 2, collate_fn=transformers.default_data_collator)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in [*loader, *loader][:STEPS]:
        batch = {key: value.to(accelerator.device) for key, value in batch.items()}
        dist.all_reduce(count := (batch["shift_labels"] != -100).sum())
        output = model(**batch, labels=batch["shift_labels"], num_items_in_batch=count)
        accelerator.backward(output.loss)
        optimizer.step()
    return weights_of(model.module)


@script()
def plain_loop(folder, gas=1, by_tokens=False):
    model, result = load(folder), {"loss": [], "grad_norm": []}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0)

    def loss_of(index, batches=1):
        start = 2 * index % len(ROWS)
        return model(**transformers.default_data_collator(ROWS[start : start + 2 * batches])).loss

    for step in range(STEPS):
        window = range(step * gas, (step + 1) * gas)
        loss = loss_of(window[0], gas) if by_tokens else sum(map(loss_of, window)) / gas
        loss.backward()
        result["loss"].append(loss.item())
        result["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: each.detach() for name, each in model.named_parameters()}
    return result | {"weights": weights, "eval_loss": (loss_of(0) + loss_of(1)).item() / 2}
