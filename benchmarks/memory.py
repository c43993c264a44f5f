"""The planner's peak beside the measured peak of live tensor bytes, on CPU ranks.

    python -m benchmarks.memory [--models gpt t5 convnet] [--ranks 2] [--bf16] [--accumulate N]

Each case trains for two steps with the real engine, and the second is measured: every storage that
an op returns counts from then until it is freed. The shared-memory transport is off, so all the
engine's buffers come from torch's allocator. On CPU ranks "host" memory is what came
from the accelerator's `empty_host`, or was made from such a tensor; the rest is "device" memory.
"""

import argparse
import gc
import json
import os
import weakref
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import zerocore
from tests.ranks import RankPool

MIB = 2**20
OFFLOADS = ("none", "optimizer", "both")
#: Stage, then how many of optimizer state and weights are offloaded.
PLACEMENTS = [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]


class Meter(TorchDispatchMode):
    """The peak bytes of live storages, on the device and on the host."""

    def __init__(self):
        super().__init__()
        self.live = {"device": 0, "host": 0}
        self.peak = dict(self.live)
        self._places = weakref.WeakKeyDictionary()
        self._is_allocating_on_host = False

    def reset(self):
        gc.collect()
        self.peak = dict(self.live)

    def watching_host_allocations(self):
        accelerator = zerocore.get_accelerator()
        allocate = accelerator.empty_host

        def empty_host(*args, **kwargs):
            with mock.patch.object(self, "_is_allocating_on_host", True):
                return allocate(*args, **kwargs)

        return mock.patch.object(accelerator, "empty_host", empty_host)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.name().startswith("aten::set_."):  # A window on a storage that is counted.
            return result
        sources = _storages([*args, *(kwargs or {}).values()])
        from_host = any(self._places.get(each) == "host" for each in sources[:1])
        place = "host" if from_host or self._is_allocating_on_host else "device"
        for storage in _storages(result):
            if storage not in self._places and storage not in sources:
                self._places[storage] = place
                self._add(place, storage.nbytes())
                weakref.finalize(storage, self._add, place, -storage.nbytes())
        return result

    def _add(self, place, size):
        self.live[place] += size
        self.peak[place] = max(self.peak[place], self.live[place])


def _storages(values):
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(values, list | tuple):
            return [storage for value in values for storage in _storages(value)]
        return [values.untyped_storage()] if torch.is_tensor(values) else []


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)),
            nn.ReLU(inplace=True),
            *(nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)),
        )

    def forward(self, x):
        return torch.relu(x + self.layers(x))


class ConvNet(nn.Module):
    """A ResNet with three stages of two blocks."""

    def __init__(self, width=64):
        super().__init__()
        layers, channels = [], 3
        for wider in (width, 2 * width, 4 * width):
            layers += [nn.Conv2d(channels, wider, 3, 2, 1), Residual(wider), Residual(wider)]
            channels = wider
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(channels, 100)

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.head(self.body(images).mean((2, 3))), labels)


def gpt(width=256, layers=6, vocabulary=8192):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_embd=width,
        n_layer=layers,
        n_head=4,
        n_positions=256,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config)


def build(model):
    if callable(model):
        return model()
    import transformers

    return transformers.AutoModelForSeq2SeqLM.from_pretrained(model)


#: The factory or name, one sample's inputs, and the micro-batch.
MODELS = {
    "gpt": (gpt, {"input_ids": (256,), "labels": (256,)}, 2),
    "t5": ("google/flan-t5-small", {"input_ids": (256,), "labels": (64,)}, 1),
    "convnet": (ConvNet, {"images": (3, 64, 64), "labels": ()}, 16),
}


def config_for(micro_batch, stage, offloads, checkpointing, bf16=False, accumulate=1):
    sections = ("offload_optimizer", "offload_param")[:offloads]
    return {
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_accumulation_steps": accumulate,
        "optimizer": {"type": "AdamW"},
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, **{name: {"device": "cpu"} for name in sections}},
        "activation_checkpointing": {"enabled": checkpointing},
        "same_host_transport": False,
    }


def kept_weights(engine):
    """The bytes of the all-gather outputs that stage 3 keeps between passes."""
    buckets = engine.train_state.model.buckets
    return sum(buffer.nbytes for bucket in buckets for buffer in bucket.unsharded_buffers())


def measure(model, inputs, config):
    """This rank's peak bytes by place, and the activations that forward left."""
    meter = Meter()
    with meter.watching_host_allocations(), meter:
        engine, *_ = zerocore.initialize(model=build(model).train(), config=config)
        size = engine.train_micro_batch_size_per_gpu()
        floats = torch.bfloat16 if engine.bfloat16_enabled() else torch.float32
        batch = {
            name: torch.ones(size, *shape, dtype=floats if name == "images" else torch.int64)
            for name, shape in inputs.items()
        }
        inputs_bytes = sum(tensor.nbytes for tensor in batch.values())
        for _ in range(2):
            meter.reset()
            for _ in range(engine.gradient_accumulation_steps()):
                before = meter.live["device"] - kept_weights(engine)
                loss = engine(**batch)
                loss = getattr(loss, "loss", loss)
                activations = meter.live["device"] - kept_weights(engine) - before + inputs_bytes
                engine.backward(loss)
                engine.step()
        peak = dict(meter.peak)
        engine.destroy()
    return {**peak, "activations": activations}


def compare(pool, model, inputs, config):
    """Predicted and measured bytes for one rank, by place."""
    plan = zerocore.memory.plan(
        model, inputs, config, ranks=pool.size, ranks_per_host=1, device="cpu"
    )
    ranks = pool.run(measure, model, inputs, config)
    predicted = {
        "device": plan.device.total,
        "host": plan.host.total,
        "activations": plan.activations_after_forward,
    }
    return {key: (size, max(rank[key] for rank in ranks)) for key, size in predicted.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--stages", nargs="+", type=int, default=[0, 1, 2, 3])
    parser.add_argument("--offloads", nargs="+", choices=OFFLOADS, default=OFFLOADS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--accumulate", type=int, default=1, metavar="N")
    parser.add_argument("--json", type=Path, help="also write the results, in bytes, to this file")
    options = parser.parse_args()
    os.environ.update(ZEROCORE_ACCELERATOR="cpu", HF_HUB_DISABLE_PROGRESS_BARS="1")

    print("MiB for one rank, as predicted / measured (error)")
    print("| Model | Stage | Offload | Checkpointing | Device | Host | Activations after forward |")
    print("|---|---|---|---|---|---|---|")
    pool, results = RankPool(options.ranks, timeout=240), []
    try:
        for name in options.models:
            model, inputs, micro_batch = MODELS[name]
            for stage, offloads in PLACEMENTS:
                if stage not in options.stages or OFFLOADS[offloads] not in options.offloads:
                    continue
                for checkpointing in (False, True):
                    case = (stage, offloads, checkpointing, options.bf16, options.accumulate)
                    config = config_for(micro_batch, *case)
                    sizes = compare(pool, model, inputs, config)
                    results.append({"model": name, "config": config, **sizes})
                    cells = [name, stage, OFFLOADS[offloads], "on" if checkpointing else "off"]
                    cells += [_show(*pair) for pair in sizes.values()]
                    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    finally:
        pool.close()
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


def _show(predicted, measured):
    if not predicted and measured < MIB:
        return "0"
    return f"{predicted / MIB:.1f} / {measured / MIB:.1f} ({predicted / measured - 1:+.1%})"


if __name__ == "__main__":
    from benchmarks import memory  # Under its own name, by which the ranks import it.

    memory.main()
