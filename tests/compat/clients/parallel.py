"""Trainer with sequence or tensor parallelism, and the plain loop that it must equal."""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from safetensors.torch import load_file

from tests.compat.clients.common import arguments, load, logged, script, token_rows

ROWS = [{key: row[key][:7] for key in row} for row in token_rows(8, seed=0)]
STEPS = 6  # Into a second epoch.


@script()
def train(folder, config, output, sequence=1, resume=None):
    parallelism = ParallelismConfig(sp_backend="deepspeed", sp_size=2) if sequence > 1 else None
    args = arguments(
        config,
        output_dir=str(output),
        parallelism_config=parallelism,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        gradient_accumulation_steps=1,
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
def plain_loop(folder):
    model, result = load(folder), {"loss": [], "grad_norm": []}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0)

    def loss_of(index):
        return model(**transformers.default_data_collator(ROWS[2 * index : 2 * index + 2])).loss

    for step in range(STEPS):
        (loss := loss_of(step % (len(ROWS) // 2))).backward()
        result["loss"].append(loss.item())
        result["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: each.detach() for name, each in model.named_parameters()}
    return result | {"weights": weights, "eval_loss": (loss_of(0) + loss_of(1)).item() / 2}
