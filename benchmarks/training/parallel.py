"""Sequence and tensor parallelism beside DeepSpeed's, and what splitting and tiling save."""

import argparse
import dataclasses
import functools
import importlib.util
import logging
import math
from typing import Any

import torch
import torch.distributed as dist
from contenders import Contender, Step, all_contenders
from measuring import measure_in_turns
from workload import ADAMW, Workload

import zerocore


def llama(workload: Workload) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=workload.vocabulary,
        hidden_size=workload.width,
        intermediate_size=7 * workload.width // 2,
        num_hidden_layers=workload.depth,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


def start(workload: Workload, name: str, kind: str, **keys: Any) -> tuple[Any, dict[str, Any]]:
    """An engine, and this rank's share of one sequence that all ranks train on."""
    library, model, mpu = importlib.import_module(name), llama(workload), None
    library.utils.logger.setLevel(logging.ERROR)
    library.init_distributed()
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0, **keys}
    config |= {"same_host_transport": False} if name == "zerocore" else {}
    tokens = workload.batch(0)[:1].to(zerocore.get_accelerator().device())
    positions = torch.arange(workload.context, device=tokens.device)[None]
    batch = {"input_ids": tokens[:, :-1], "shift_labels": tokens[:, 1:], "position_ids": positions}
    if kind == "tensor":
        config["tensor_parallel"] = {"autotp_size": workload.ranks}
    elif kind == "sequence":
        home = name if name == "zerocore" else f"{name}.runtime.sequence_parallel.ulysses_sp"
        register = importlib.import_module(home).UlyssesSPAttentionHF.register_with_transformers
        mpu = register(model, "sdpa", workload.ranks, 1)
        batch = {key: each.chunk(workload.ranks, 1)[dist.get_rank()] for key, each in batch.items()}
    batch = {key: each.contiguous() for key, each in batch.items()}
    make = functools.partial(torch.optim.AdamW, fused=True, **ADAMW)
    options = {"optimizer": make, "model_parameters": None, "config": config, "mpu": mpu}
    engine, *_ = library.initialize(model=model, **options)
    return engine, batch | {"labels": batch["shift_labels"], "num_items_in_batch": workload.context}


def training(workload: Workload, **options: Any) -> Step:
    engine, batch = start(workload, **options)

    def step(_: torch.Tensor) -> torch.Tensor:
        engine.backward(loss := engine(**batch).loss)
        engine.step()
        return loss

    return step


def counting(workload: Workload, **options: Any) -> Step:
    """In place of a loss: the bytes that forward saves for backward, without the weights."""
    engine, batch = start(workload, **options)

    def step(_: torch.Tensor) -> torch.Tensor:
        saved: dict[int, torch.UntypedStorage] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            engine(**batch)
        for parameter in engine.parameters():
            saved.pop(parameter.untyped_storage().data_ptr(), None)
        return torch.tensor(float(sum(each.nbytes() for each in saved.values())))

    return step


def contender(build: Any, name: str = "zerocore", **options: Any) -> Contender:
    usual = all_contenders()["zerocore 2"] if name == "zerocore" else Contender(build, name)
    return usual._replace(build=functools.partial(build, name=name, **options))


def compare_speed(workload: Workload, kind: str, stage: int) -> None:
    names = ["zerocore", *["deepspeed"] * bool(importlib.util.find_spec("deepspeed"))]
    options = {"kind": kind, "zero_optimization": {"stage": stage, "reduce_bucket_size": 5_000_000}}
    results = measure_in_turns([(contender(training, each, **options), workload) for each in names])
    for name, result in zip(names, results, strict=True):
        seconds, ratio = result.step_seconds, result.step_seconds / results[0].step_seconds
        print(f"{kind}, stage {stage}, {name}: {1000 * seconds:.0f} ms, {ratio:.2f}x")
    if not math.isclose(results[0].loss, results[-1].loss, rel_tol=2e-2):
        raise SystemExit(f"The losses differ: {[each.loss for each in results]}.")


def compare_activations(workload: Workload) -> None:
    split = dataclasses.replace(workload, steps=1, warm_up=0)
    runs = [("none", dataclasses.replace(split, ranks=1)), ("sequence", split)]
    whole, part = measure_in_turns([(contender(counting, kind=k), each) for k, each in runs])
    print(f"Saved for backward on each of {split.ranks} ranks: {part.loss / whole.loss:.3f}x.")


def compare_tiling() -> None:
    short = Workload(
        width=64, depth=4, vocabulary=128_000, context=512, ranks=1, warm_up=0, steps=1
    )
    options = {"kind": "none", "activation_checkpointing": {"enabled": True}}
    for tile, context in ((0, short.context), (128, 4 * short.context)):
        run = contender(training, **options, sequence_tile_size=tile)
        (result,) = measure_in_turns([(run, dataclasses.replace(short, context=context))])
        print(f"{context} tokens, sequence_tile_size {tile}: {result.memory / 2**20:.0f} MiB")


def main() -> None:
    parts = ["sequence", "tensor", "activations", "tiling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--stages", nargs="+", type=int, default=(1, 3))
    parser.add_argument("--width", type=int, default=Workload.width)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--steps", type=int, default=7)
    arguments = vars(parser.parse_args())
    only, stages, workload = arguments.pop("only"), arguments.pop("stages"), Workload(**arguments)
    print(workload)
    for kind in (each for each in parts[:2] if each in only):
        for stage in stages:
            compare_speed(workload, kind, stage)
    if "activations" in only:
        compare_activations(workload)
    if "tiling" in only:
        compare_tiling()


if __name__ == "__main__":
    main()
