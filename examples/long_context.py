"""A small Llama that trains on long sequences, of which no rank holds a whole one.

    zerocore --num_gpus 2 examples/long_context.py --tokens 4096

All ranks split each sequence, and each runs its MLPs and its loss on tiles. It needs transformers.
"""

import argparse

import torch
import torch.distributed as dist
import transformers

import zerocore

VOCABULARY = 64
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-3}},
    "zero_optimization": {"stage": 3},
    "activation_checkpointing": {"enabled": True},
    "sequence_tile_size": 512,
}


def sample(tokens: int, seed: int) -> dict[str, torch.Tensor]:
    """Counting in a circle. As with a prompt, the first half is not in the loss."""
    ids = (torch.arange(tokens)[None] + 13 * seed) % VOCABULARY
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(tokens) < tokens // 2, -100)}


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=20)
    options, _ = parser.parse_known_args(arguments)
    zerocore.init_distributed()
    rank, size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    mpu = zerocore.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size)
    engine, *_ = zerocore.initialize(model=model, config=CONFIG, mpu=mpu)

    own = [sample(options.tokens, seed) for seed in range(rank, options.steps, size)]
    losses = []
    for batch in zerocore.UlyssesSPDataLoaderAdapter(own, rank, dist.group.WORLD, size):
        batch = {key: value.to(engine.device) for key, value in batch.items()}
        # The ranks' gradients are summed, so each divides by the whole sequence's labels.
        dist.all_reduce(count := (batch["shift_labels"] != -100).sum())
        loss = engine(**batch, labels=batch["shift_labels"], num_items_in_batch=count).loss
        engine.backward(loss)
        engine.step()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item())
        if rank == 0:
            print(f"step {engine.global_steps}: loss {losses[-1]:.3f}")
    engine.destroy()
    return losses


if __name__ == "__main__":
    main()
