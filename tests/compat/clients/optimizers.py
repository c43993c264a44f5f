"""Other packages' optimizers, in a plain loop and under Trainer."""

import functools

import bitsandbytes
import prodigyopt
import schedulefree
import torch
import torch.distributed as dist
import torchao.optim
import transformers
from torch import nn

from tests import parity
from tests.checkpoint.runs import assert_same
from tests.compat.clients import trainer
from zerocore.optim.lamb import Lamb

_ADAM = {"lr": 0.01, "eps": 1e-3}
KINDS = {
    "bitsandbytes": functools.partial(bitsandbytes.optim.AdamW8bit, **_ADAM),
    "torchao": functools.partial(torchao.optim.AdamW8bit, **_ADAM),
    "transformers' Adafactor": transformers.Adafactor,
    "torch's Adafactor": torch.optim.Adafactor,
    "torch's Muon": functools.partial(torch.optim.Muon, lr=0.02),
    "Lamb": functools.partial(Lamb, **_ADAM),
    "schedulefree": functools.partial(schedulefree.AdamWScheduleFree, **_ADAM),
    "Prodigy": prodigyopt.Prodigy,
}


def make_model():
    """Its matrices are large enough for 8-bit state."""
    layers = [nn.Linear(64, 64, bias=False) for _ in range(3)]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def loss_of(model, rank, index):
    return model(parity.batch(rank, index, 16, 64)).square().mean()


def set_mode(optimizer, mode):
    getattr(optimizer, mode, lambda: None)()


def train_and_resume(name, stage, folder):
    """Two ranks add as one process does, so without clipping all three runs have the same bits."""
    settings = parity.config_for(stage, zero={"reduce_bucket_size": 9000}, gradient_clipping=0)
    reference = parity.seeded(make_model)
    optimizer = KINDS[name](reference.parameters())
    set_mode(optimizer, "train")
    losses, _ = parity.train_reference(reference, loss_of, optimizer, 5, clipping=0)
    set_mode(optimizer, "eval")
    expected = parity.full_weights(reference)

    for first_step in (0, 3):
        with parity.engine_for(parity.seeded(make_model), settings, KINDS[name]) as engine:
            set_mode(engine.optimizer, "train")
            if first_step:
                engine.load_checkpoint(folder)
            else:
                assert parity.train_engine(engine, loss_of, 3)[0] == losses[:3]
                engine.save_checkpoint(folder)
            assert parity.train_engine(engine, loss_of, 2, first_step=3)[0] == losses[3:]
            set_mode(engine.optimizer, "eval")
            assert_same(parity.full_weights(engine.module), expected)
    return expected if dist.get_rank() == 0 else None


def resume_alone(name, folder):
    """The same checkpoint on one rank, which takes both ranks' micro-batches."""
    settings = parity.config_for(2, gas=2, gradient_clipping=0)
    with parity.engine_for(make_model(), settings, KINDS[name]) as engine:
        engine.load_checkpoint(folder)
        for index in (3, 4):
            for rank in (0, 1):
                engine.backward(loss_of(engine, rank, index))
                engine.step()
        set_mode(engine.optimizer, "eval")
        return parity.full_weights(engine.module)


def train_eagerly(*args, **kwargs):
    """Under Trainer. torchao would compile its step for each shape, which takes minutes."""
    with torch.compiler.set_stance("force_eager"):
        return trainer.train(*args, **kwargs)
