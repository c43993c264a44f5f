"""Tiny Hugging Face models, trained in one process and on any shape of job."""

import copy
import functools

import torch
import torch.distributed as dist

import zerocore
from tests.parity import adamw, config_for, engine_for
from zerocore.parallel.sequence.loader import cut

VOCABULARY, LENGTH = 37, 13  # Neither divides by any size.
GATHERS = {"stage3_gather_16bit_weights_on_model_save": True}


def make(family="Llama", lora=False, **changes):
    import transformers

    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "use_cache": False,
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if lora:
        import peft

        options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    return model.train()


def batch_of(step, replica):
    """Plain, packed, and padded on both sides, in turn."""
    generator = torch.Generator().manual_seed(10 * step + replica)
    tokens = torch.randint(1, VOCABULARY, (2, LENGTH), generator=generator, device="cpu")
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    batch["labels"][:, : 8 * (replica % 2)] = -100  # So that some ranks have no label.
    if step % 3 == 1:
        rows = [[*range(7), *range(6)], [*range(3), *range(10)]]
        batch["position_ids"] = torch.tensor(rows, device="cpu")
    elif step % 3 == 2:
        batch["attention_mask"] = mask = torch.ones_like(tokens)
        mask[0, :3] = mask[1, -4:] = 0
    return batch


def on_device(batch):
    return {key: value.to(zerocore.get_accelerator().device()) for key, value in batch.items()}


def trained(parameters):
    return adamw([each for each in parameters if each.requires_grad])


def train_alone(model, replicas_by_step):
    """Each step's mean loss and norm, and the last weights."""
    optimizer, history = trained(model.parameters()), []
    for step, replicas in enumerate(replicas_by_step):
        loss = sum(model(**on_device(batch_of(step, r))).loss for r in range(replicas)) / replicas
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history, {name: each.detach().cpu() for name, each in model.named_parameters()}


def job(make_model, stage, sequence=1, tensor=1, zero=None, init=False, **top_level):
    """An engine, as a block."""
    with zerocore.zero.Init(enabled=init):
        model = make_model()
    zerocore.tp_model_init(model, tensor)
    mpu = zerocore.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", sequence, 2)
    config = config_for(stage, zero={"reduce_bucket_size": 2000, **(zero or {})}, **top_level)
    return engine_for(model, config, trained, mpu=mpu)


def train_step(engine, step):
    mesh, size = engine.train_state.mesh, engine.sequence_parallel_size
    batch = batch_of(step, mesh.batch.index(mesh.rank))
    if size > 1:
        count = (batch["labels"][:, 1:] != -100).sum()
        batch = cut(batch, engine.mpu.get_sequence_parallel_rank(), size)
        batch |= {"labels": batch["shift_labels"], "num_items_in_batch": count}
    loss = engine(**on_device(batch)).loss
    engine.backward(loss)
    engine.step()
    dist.all_reduce(total := loss.detach().clone())
    return total.item() * size / dist.get_world_size(), engine.get_global_grad_norm().item()


def weights_of(engine):
    return {name: weight.cpu() for name, weight in engine.stream_weights()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def check_parity(stage, sequence=1, tensor=1, model=None, **options):
    make_model = functools.partial(make, **model or {})
    replicas = dist.get_world_size() // sequence // tensor
    history, weights = train_alone(make_model(), [replicas] * 3)
    with job(make_model, stage, sequence, tensor, **copy.deepcopy(options)) as engine:
        assert_close([train_step(engine, step) for step in range(3)], history)
        assert_close(weights_of(engine), weights)
