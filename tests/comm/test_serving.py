"""Reading stage 3 weights while the peers' scripts are elsewhere."""

import copy
import io
import pickle
import time
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import zerocore
from tests.parity import TRANSPORTS, Net, batch, config_for, engine_for, plain_loss, seeded, sgd
from zerocore.comm.messages import Message
from zerocore.errors import UsageError
from zerocore.zero.stage3 import state_values

APART = config_for(3, same_host_transport=False)
OFFLOADED = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}


def train(engine, reference, steps, first=0):
    """Both, on all ranks' batches."""
    optimizer = vars(reference).setdefault("optimizer", sgd(reference.parameters()))
    size = dist.get_world_size()
    for index in range(first, first + steps):
        engine.backward(plain_loss(engine, dist.get_rank(), index))
        engine.step()
        optimizer.zero_grad()
        for rank in range(size):
            (plain_loss(reference, rank, index) / size).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()


def impatient():
    """So that a short sleep counts as staying away, in training too."""
    return mock.patch.object(Message, "patience", 0.0)


@pytest.mark.parametrize(
    "zero", [{}, OFFLOADED, {"stage3_max_reuse_distance": 10**6}], ids=["plain", "offload", "reuse"]
)
def test_validation_loops_of_unequal_length_finish(ranks, zero):
    def work():
        reference, settings = seeded(Net), config_for(3, zero=zero, same_host_transport=False)
        with engine_for(seeded(Net), settings) as engine:
            for epoch in range(2):
                train(engine, reference, 3, 3 * epoch)
                with torch.no_grad():
                    own = range(5 - dist.get_rank())
                    total = sum(plain_loss(engine, dist.get_rank(), index) for index in own)
                    dist.all_reduce(total)
                    pairs = [(rank, index) for rank in range(3) for index in range(5 - rank)]
                    expected = sum(plain_loss(reference, *pair) for pair in pairs)
                torch.testing.assert_close(total, expected)

    ranks(3).run(work)


def test_one_rank_evaluates_gathers_and_differentiates_alone(ranks):
    def saliency(model):
        inputs = batch(0, 9).requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs)[0]

    def work():
        reference = seeded(Net)
        with engine_for(seeded(Net), APART) as engine:
            train(engine, reference, 4)
            if dist.get_rank() == 1:
                with torch.no_grad():
                    torch.testing.assert_close(engine(batch(0, 7)), reference(batch(0, 7)))
                torch.testing.assert_close(saliency(engine), saliency(reference))
                with zerocore.zero.GatheredParameters(engine.module.head.weight):
                    torch.testing.assert_close(engine.module.head.weight, reference.head.weight)
            dist.barrier()
            train(engine, reference, 2, 4)
            torch.testing.assert_close(plain_loss(engine, 0, 8), plain_loss(reference, 0, 8))

    ranks(3).run(work)


class Exchanging(Net):
    """It has a collective of its own between its blocks, as a mixture of experts has."""

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
            dist.all_reduce(torch.zeros(1))
        return self.head(x)


@pytest.mark.parametrize("make_model", [Net, Exchanging])
def test_a_late_rank_changes_no_bit(ranks, make_model):
    def losses(late_steps):
        with engine_for(seeded(make_model), {**APART, "gradient_accumulation_steps": 2}) as engine:
            order, found = engine.train_state.model.order, []
            for index in range(12):
                if dist.get_rank() == 1 and index in late_steps:
                    before = order.channel.rounds
                    while order.channel.rounds == before:
                        time.sleep(0.05)
                    time.sleep(0.1)
                found.append((loss := plain_loss(engine, dist.get_rank(), index)).item())
                engine.backward(loss)
                engine.step()
            return found

    def work():
        with impatient():
            assert losses(late_steps=(1, 8, 9)) == losses(late_steps=())

    ranks(2).run(work)


def test_no_shard_is_served_in_the_middle_of_its_update(ranks):
    def work():
        reference = seeded(Net)
        with engine_for(seeded(Net), APART) as engine, impatient():
            shards = engine.train_state.optimizer
            update = shards.update
            shards.update = lambda *args: (time.sleep(dist.get_rank()), update(*args))
            train(engine, reference, 1)
            torch.testing.assert_close(plain_loss(engine, 0, 8), plain_loss(reference, 0, 8))

    ranks(2).run(work)


def test_a_rank_that_wrote_to_its_shard_waits_for_the_peers_to_do_so(ranks):
    def work():
        reference = seeded(Net)
        with engine_for(seeded(Net), APART) as engine, impatient(), torch.no_grad():
            time.sleep(dist.get_rank())
            for ours, theirs in zip(engine.parameters(), reference.parameters(), strict=True):
                ours.ds_tensor.mul_(0.5)
                theirs.mul_(0.5)
            torch.testing.assert_close(plain_loss(engine, 0, 8), plain_loss(reference, 0, 8))

    ranks(2).run(work)


def through_torch_save(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


COPIES = [
    through_torch_save,
    lambda state: pickle.loads(pickle.dumps(state)),
    lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    lambda state: {name: value.detach().cpu() for name, value in state.items()},
    copy.deepcopy,
]


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_one_rank_saves_a_state_dict(ranks, same_host):
    def work():
        reference = seeded(Net)
        with engine_for(seeded(Net), config_for(3, same_host_transport=same_host)) as engine:
            early = engine.module.state_dict()
            initial = copy.deepcopy(early)
            train(engine, reference, 2)
            if dist.get_rank() == 0:
                for make_copy in COPIES:
                    saved = make_copy(engine.module.state_dict())
                    assert {type(value) for value in saved.values()} == {torch.Tensor}
                    torch.testing.assert_close(saved, reference.state_dict(), check_device=False)
                torch.testing.assert_close(copy.deepcopy(early), reference.state_dict())
                with pytest.raises(UsageError, match=r"head\.weight.*GatheredParameters"):
                    early["head.weight"].zero_()
            dist.barrier()
            torch.testing.assert_close(initial, seeded(Net).state_dict())
            engine.module.load_state_dict(engine.module.state_dict())
            torch.testing.assert_close(plain_loss(engine, 0, 8), plain_loss(reference, 0, 8))

    ranks(2).run(work)


def test_torch_save_holds_one_weight_at_a_time_and_keeps_ties(ranks):
    def tied():
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(6)))
        model[5].weight = model[0].weight
        return model

    def work():
        alive, most, read = weakref.WeakSet(), [], state_values._read

        def counting(parameter):
            alive.add((value := read(parameter)).untyped_storage())
            most.append(len(alive))
            return value

        with engine_for(seeded(tied), {**APART, "bf16": {"enabled": True}}) as engine:
            with mock.patch.object(state_values, "_read", counting):
                saved = through_torch_save(engine.module.state_dict())
            assert len(most) == 5 and max(most) == 1
            assert saved["0.weight"].data_ptr() == saved["5.weight"].data_ptr()
            expected = seeded(tied).bfloat16().state_dict()
            torch.testing.assert_close(saved, expected, check_device=False)

    ranks(2).run(work)


def test_one_rank_generates_and_calls_save_pretrained(ranks, tmp_path):
    def work():
        from transformers import GPT2Config, GPT2LMHeadModel

        def gpt():
            sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
            return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)).eval()

        reference, prompt = seeded(gpt), torch.tensor([[1, 2]])
        with engine_for(seeded(gpt), APART, None) as engine:
            if dist.get_rank() == 0:
                tokens = engine.module.generate(prompt, max_new_tokens=4)
                assert tokens.tolist() == reference.generate(prompt, max_new_tokens=4).tolist()
                engine.module.save_pretrained(tmp_path)
            dist.barrier()
        loaded = GPT2LMHeadModel.from_pretrained(tmp_path)
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict())

    ranks(2).run(work)
