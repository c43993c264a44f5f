"""A Trainer script: it fine-tunes a tiny Llama at stage 3, then resumes from halfway through."""

import sys
from pathlib import Path

import torch
import transformers

import zerocore
from benchmarks.gpu_check.backend_calls import backend_calls, describe
from benchmarks.gpu_check.layouts import communicate_like_gpus
from zerocore.comm.communicators import Communicators

STEPS, SAVED_AT, VOCABULARY = 6, 3, 64


def fine_tune(folder: Path, checkpoint: Path | None = None) -> list[float]:
    """The losses of the steps that this run took."""
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": "auto"},
    }
    arguments = transformers.TrainingArguments(  # Before the model, which is then built sharded.
        output_dir=str(folder),
        deepspeed=config,
        use_cpu=zerocore.get_accelerator().name == "cpu",
        bf16=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    shape = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,  # So the device's random state must be restored too.
    )
    transformers.set_seed(1 if checkpoint else 0)  # Only the checkpoint can make the weights equal.
    # The backward of the fused attention kernels does not give the same bits twice.
    model = transformers.AutoModelForCausalLM.from_config(shape, attn_implementation="eager")
    assert model.lm_head.weight.numel() == 0, "The model was not built under zero.Init."
    # With few of the tokens in use, the loss falls by far more than dropout moves it.
    rows = torch.randint(8, (256, 16), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows.tolist()]

    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    engine = trainer.model_wrapped
    assert type(engine) is zerocore.Engine, type(engine)
    assert (engine.global_steps, engine.skipped_steps) == (STEPS, 0)
    losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    return losses[SAVED_AT if checkpoint else 0 :]


def main(folder: Path) -> None:
    Communicators.smallest_group = 1
    communicate_like_gpus()
    with backend_calls() as counts:
        unbroken = fine_tune(folder / "unbroken")
        resumed = fine_tune(folder / "resumed", folder / f"unbroken/checkpoint-{SAVED_AT}")
    assert unbroken[-1] < unbroken[0], f"It has learned nothing: {unbroken}"
    assert resumed == unbroken[SAVED_AT:], f"{resumed} after resuming, but {unbroken} without"
    if torch.distributed.get_rank() == 0:
        summary = f"the last {len(resumed)} of {STEPS} losses are equal; {describe(counts)}"
        (folder / "summary").write_text(f"transformers {transformers.__version__}; {summary}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
