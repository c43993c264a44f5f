"""What a script does to the weights and their memory has PyTorch's result, or all ranks raise."""

import copy
import io
import pickle
from functools import partial
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import zerocore
from tests.parity import (
    OFFLOADS,
    Net,
    adamw,
    assert_same_weights,
    batch,
    check_parity,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seeded,
    sgd,
    train_engine,
    train_reference,
)
from zerocore.errors import RankMismatchError, UnsupportedError, UsageError, ZerocoreError
from zerocore.utils import safe_get_full_fp32_param
from zerocore.zero import GatheredParameters, aliases
from zerocore.zero.params import lookup
from zerocore.zero.store import PARAM

BF16 = {"bf16": {"enabled": True}}
PERSISTENT = {"stage3_param_persistence_threshold": 10**6}
#: Ranks, and a config in which the parameters are never sharded.
UNSHARDED = {
    "0": (2, config_for(0)),
    "1-offload": (2, config_for(1, zero=OFFLOADS[0][1])),
    "2-gloo": (3, config_for(2, same_host_transport=False)),
    "3-persistent": (2, config_for(3, zero=PERSISTENT)),
}
SHARDED = {
    "3": (2, config_for(3)),
    "3-gloo-offload": (3, config_for(3, zero=OFFLOADS[3][1], same_host_transport=False)),
}


def for_each(jobs):
    return pytest.mark.parametrize(("size", "settings"), jobs.values(), ids=jobs)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def trained(steps):
    model = seeded(Net)
    train_reference(model, plain_loss, sgd(model.parameters()), steps)
    return model


def is_in_bucket(parameter):
    flat = lookup(parameter).bucket.store[PARAM]
    return 0 <= parameter.data_ptr() - flat.data_ptr() < flat.nbytes


# Memory that moves


@for_each(UNSHARDED)
def test_whatever_shares_a_weights_memory_follows_it(ranks, size, settings, tmp_path):
    def check():
        model = seeded(Net)
        from_before = model.blocks[0].state_dict()
        with engine_for(model, settings) as engine:
            train_engine(engine, plain_loss, 1)
            model.stem.share_memory()
            if dist.get_rank() == 1:
                ForkingPickler.dumps(model.head.state_dict())  # What a queue's `put` does.
            model.blocks[1].up.weight.data = assigned = model.blocks[1].up.weight.detach().clone()
            other_mapping = torch.empty(0).set_(
                torch.UntypedStorage._new_shared_fd_cpu(
                    *model.stem.bias.untyped_storage()._share_fd_cpu_()
                )
            )

            def assert_they_follow(reference):
                assert_close(from_before, reference.blocks[0].state_dict())
                assert_close(assigned, reference.blocks[1].up.weight)
                assert_close(other_mapping, reference.stem.bias)
                assert_close(model.state_dict(), reference.state_dict())

            train_engine(engine, plain_loss, 1, first_step=1)
            engine.save_checkpoint(tmp_path)
            train_engine(engine, plain_loss, 2, first_step=2)
            assert_they_follow(trained(4))
            engine.load_checkpoint(tmp_path)
            assert_they_follow(trained(2))

            from_before.clear()
            train_engine(engine, plain_loss, 1, first_step=2)
            assert all(map(is_in_bucket, model.blocks[0].parameters()))
            assert_same_weights(model, trained(3))

    ranks(size).run(check)


def test_a_state_dict_follows_through_a_rebuild_and_the_load_of_frozen_weights(ranks, tmp_path):
    def check():
        model = seeded(Net)
        frozen = model.stem.requires_grad_(False).state_dict()
        with engine_for(model, config_for(3, zero=PERSISTENT)) as engine:
            engine.save_checkpoint(tmp_path)
            frozen["bias"].zero_()
            engine.load_checkpoint(tmp_path)
            assert_close(frozen, seeded(Net).stem.state_dict())
            kept = model.state_dict()
            model.stem.requires_grad_(True)
            train_engine(engine, plain_loss, 2)
            assert_close(kept, trained(2).state_dict())

    ranks(2).run(check)


@pytest.mark.parametrize(
    ("settings", "is_flat"),
    [(config_for(3), False), (config_for(1, bf16={"enabled": True}), False), (config_for(0), True)],
)
def test_a_state_dict_that_cannot_follow_raises_once_it_is_outdated(ranks, settings, is_flat):
    def check():
        model, teacher = seeded(Net), Net()
        if is_flat:  # As cuDNN keeps a recurrent layer's weights.
            flat = nn.utils.parameters_to_vector(model.parameters()).detach()
            nn.utils.vector_to_parameters(flat, model.parameters())
        model.stem.requires_grad_(False)
        kept, cloned = model.state_dict(), copy.deepcopy(model.state_dict())
        teacher.load_state_dict(kept, assign=True)
        with engine_for(model, settings) as engine:
            model.share_memory()
            assert_close(kept, cloned)
            train_engine(engine, plain_loss, 1)
            with pytest.raises(UsageError, match=r"shared its memory with head\.bias"):
                cloned["head.bias"].lerp_(kept["head.bias"], 0.1)
            assert_close(kept["stem.bias"], cloned["stem.bias"])
            assert_close(teacher.state_dict(), cloned)

    ranks(2).run(check)


@pytest.mark.parametrize("can_swap", [True, False])
def test_weights_can_trade_memory_and_be_put_back(ranks, can_swap, tmp_path):
    def edit(model):
        first, last = model.blocks[0].up.weight, model.blocks[2].up.weight
        first.data, last.data = last.data, first.data
        model.stem.weight.data = model.stem.weight.data.t()

    def check():
        reference, model = seeded(Net), seeded(Net)
        edit(reference)
        train_reference(reference, plain_loss, sgd(reference.parameters()), 2)
        as_torch_2_11 = mock.patch.object(
            aliases, "swap_memory", (can_swap and aliases.swap_memory) or None
        )
        with as_torch_2_11, engine_for(model, config_for(2)) as engine:
            edit(model)
            backup, model.head.weight.data = model.head.weight.data, torch.ones(3, 8)
            engine.save_checkpoint(tmp_path)
            model.head.weight.data = backup
            train_engine(engine, plain_loss, 2)
            assert_same_weights(model, reference)

    ranks(2).run(check)


def test_two_trained_parameters_cannot_be_tied_through_data(ranks):
    def check():
        with engine_for(model := seeded(Net), config_for(1)) as engine:
            own = model.blocks[1].up.weight.data
            model.blocks[1].up.weight.data = model.blocks[0].up.weight.data
            with pytest.raises(UnsupportedError, match="two parameters over the same memory"):
                train_engine(engine, plain_loss, 1)
            model.blocks[1].up.weight.data = own

    ranks(2).run(check)


# ds_tensor


@for_each(SHARDED | {"persistent": UNSHARDED["3-persistent"]})
def test_a_shard_can_be_replaced_and_put_back(ranks, size, settings):
    def check():
        reference = seeded(Net)
        with engine_for(model := seeded(Net), settings) as engine:
            backups = [parameter.ds_tensor.data for parameter in model.parameters()]
            for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                ours.ds_tensor.data = ours.ds_tensor.data * 2
                theirs.data *= 2
            assert_close(engine(batch(0, 0)), reference(batch(0, 0)))
            assert_same_weights(model, reference)
            for parameter in model.parameters():
                parameter.ds_tensor = backups.pop(0)
            train_engine(engine, plain_loss, 2)
            assert_same_weights(model, trained(2))
            with pytest.raises(UsageError, match=r"ds_tensor of head\.bias holds"):
                model.head.bias.ds_tensor.data = torch.ones(99)

    ranks(size).run(check)


def test_a_shard_that_moves_to_the_host_frees_its_memory_and_comes_back(ranks):
    """There is no second device here to assign a tensor from, so this asks for the move itself."""

    def check():
        settings = config_for(3, same_host_transport=False)
        with engine_for(model := seeded(Net), settings) as engine:
            train_engine(engine, plain_loss, 1)
            bucket = lookup(model.head.weight).bucket
            old = StorageWeakRef(bucket.store[PARAM].untyped_storage())
            if dist.get_rank() == 0:
                bucket.loans.move(to_host=True)
                assert old.expired() and bucket.is_offloaded
            train_engine(engine, plain_loss, 2, first_step=1)
            assert not bucket.is_offloaded
            assert_same_weights(model, trained(3))

    ranks(2).run(check)


def test_an_edit_of_a_shard_drops_the_remainders_of_just_those_elements(ranks):
    def check():
        with engine_for(model := seeded(Net), config_for(3, **BF16), adamw) as engine:
            weight, store = model.stem.weight, lookup(model.stem.weight).bucket.store
            train_engine(engine, plain_loss, 1)
            size = sum(buffer.nbytes for buffer, _ in store.allocated())
            weight.ds_tensor.sum()
            engine(batch(0, 0))
            assert sum(buffer.nbytes for buffer, _ in store.allocated()) == size

            held = [weight.ds_tensor]
            train_engine(engine, plain_loss, 1)
            for edit in (
                lambda: held.pop()[::2].fill_(3),
                lambda: weight.ds_tensor.data[1::4].fill_(3),
            ):
                edit()
                engine(batch(0, 0))
                master = safe_get_full_fp32_param(weight)
                is_edited = master.bfloat16() == 3
                assert is_edited.any() and (master[is_edited] == 3).all()
                assert (master != master.bfloat16())[~is_edited].all()

    ranks(2).run(check)


# Stale graphs


@for_each(UNSHARDED | SHARDED)
def test_backward_through_updated_weights_raises_as_in_pytorch(ranks, size, settings, tmp_path):
    def check():
        model = seeded(Net)
        model.blocks[0].requires_grad_(False)
        x = batch(0, 0).requires_grad_()
        with engine_for(model, settings | {"gradient_accumulation_steps": 2}) as engine:

            def micro_batch(factor=1.0):
                engine.backward(model.blocks[1](x).sum() * factor)
                engine.step()

            def graph(module):
                output = module(x).sum()
                return lambda: torch.autograd.grad(output, x, retain_graph=True)

            updated, frozen, unused = map(graph, (model.blocks[1], model.blocks[0], model.head))
            micro_batch()
            updated()
            micro_batch(torch.inf)
            assert engine.skipped_steps == 1
            updated()
            micro_batch()
            micro_batch()
            frozen()
            unused()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                updated()
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                unused()

    ranks(size).run(check)


# Edits that differ between ranks


class Renormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.net = nn.Embedding(12, 8, max_norm=1), Net(depth=1)

    def forward(self, rows):
        return self.net(self.table(rows))


def rows_by_rank(model, rank, index):
    return model(torch.arange(4) + 4 * rank).square().mean()


def on_last_rank(edit):
    def edit_there(weight):
        if dist.get_rank() == dist.get_world_size() - 1:
            edit(weight)

    return edit_there


def edit_weight(edit, module, _):
    edit(module.weight)


BY_RANK = [
    on_last_rank(lambda weight: weight.detach().mul_(2)),
    on_last_rank(lambda weight: weight.data[-1:].zero_()),
    on_last_rank(lambda weight: setattr(weight, "data", weight.data + 1)),
    lambda weight: weight.data[2 * dist.get_rank()].add_(1),  # The sums stay equal.
]


@for_each(UNSHARDED | SHARDED)
def test_all_ranks_refuse_a_weight_that_differs_between_them(ranks, size, settings, tmp_path):
    def check():
        refusal = pytest.raises(RankMismatchError, match=r"table\.weight was edited")
        with engine_for(seeded(Renormed), settings) as engine, refusal:
            train_engine(engine, rows_by_rank, 1)

        for edit in BY_RANK:
            with engine_for(model := seeded(lambda: Net(depth=1)), settings) as engine:
                model.blocks[0].norm.register_forward_pre_hook(partial(edit_weight, edit))
                engine.backward(plain_loss(engine, 0, 0))
                for call in (engine.step, lambda: engine.save_checkpoint(tmp_path)):
                    with pytest.raises(ZerocoreError, match=r"blocks\.0\.norm\.weight was"):
                        call()

    ranks(size).run(check)


@pytest.mark.parametrize(("stage", "was_trained"), [(3, False), (3, True), (2, True)])
def test_a_frozen_weight_is_refused_where_the_ranks_edits_would_mix(ranks, stage, was_trained):
    def check():
        model = seeded(Net)
        model.stem.requires_grad_(was_trained)
        with engine_for(model, config_for(stage)) as engine:
            model.stem.requires_grad_(False)
            model.stem.register_forward_pre_hook(partial(edit_weight, BY_RANK[0]))
            with pytest.raises(RankMismatchError, match=r"stem\.weight was edited"):
                train_engine(engine, plain_loss, 1)

    ranks(2).run(check)


@pytest.mark.parametrize("settings", [config_for(2), config_for(3, zero=PERSISTENT)])
def test_the_first_ranks_copy_of_a_frozen_weight_is_saved(ranks, settings, tmp_path):
    def check():
        model = seeded(Net)
        model.stem.requires_grad_(False)
        with engine_for(model, settings) as engine:
            model.stem.weight.data.fill_(dist.get_rank())
            train_engine(engine, plain_loss, 1)
            engine.save_checkpoint(tmp_path)
            engine.load_checkpoint(tmp_path)
            assert not model.stem.weight.any()

    ranks(2).run(check)


class Harmless(Net):
    """Its edits leave the ranks with the same weights, to rounding."""

    def __init__(self):
        super().__init__(depth=1)
        self.stem.register_forward_pre_hook(self.edit)

    @staticmethod
    def edit(stem, _):
        stem.weight.data.clamp_(-0.2, 0.2)
        stem.weight.data[0] *= 1 + 1e-7 * dist.get_rank()
        if dist.get_rank() == 1:
            stem.bias.detach().clamp_(-9, 9)


@for_each({name: (UNSHARDED | SHARDED)[name] for name in ("2-gloo", *SHARDED)})
def test_edits_with_the_same_result_on_all_ranks_are_kept(ranks, size, settings):
    def frozen_table():
        model = Renormed()
        model.table.requires_grad_(False).weight.renorm_(2, 0, 0.9)
        return model

    ranks(size).run(check_parity, Harmless, settings)
    ranks(size).run(check_parity, frozen_table, settings, rows_by_rank)


def test_data_works_in_compiled_and_transformed_code(ranks):
    def check():
        with engine_for(model := seeded(Net), config_for(2)):
            x, bias = batch(0, 0, 3), seeded(Net).head.bias.detach()

            def scaled(x):
                return (x * model.head.bias.data).sum()

            assert_close(torch.compile(scaled, backend="eager", fullgraph=True)(x), x @ bias)
            assert_close(torch.func.grad(scaled)(x), bias)
            with torch.inference_mode():
                assert_close(scaled(x), x @ bias)

    ranks(2).run(check)


def test_only_edits_that_differ_cost_a_round(ranks):
    def check():
        with engine_for(model := seeded(Net), config_for(2, same_host_transport=False)) as engine:
            channel, rounds = engine.train_state.model.order.channel, []
            train_engine(engine, plain_loss, 3)
            for edit in (
                lambda weight: None,
                on_last_rank(lambda weight: weight.data.sum()),
                lambda weight: weight.data.mul_(0.5),
                on_last_rank(lambda weight: weight.data.mul_(1)),
                lambda weight: None,
            ):
                edit(model.head.weight)
                before = channel.rounds
                train_engine(engine, plain_loss, 1)
                rounds.append(channel.rounds - before)
            assert rounds == [4, 4, 4, 7, 4]

    ranks(2).run(check)


def test_the_first_ranks_own_weights_are_exported(ranks, tmp_path):
    def check():
        with engine_for(model := seeded(Net), config_for(2)) as engine:
            for parameter in model.parameters() if dist.get_rank() == 0 else ():
                parameter.data.fill_(1)
            engine.save_16bit_model(tmp_path)

    ranks(2).run(check)
    assert all(value.eq(1).all() for value in torch.load(tmp_path / "pytorch_model.bin").values())


# Copies


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, torch.Tensor))


@pytest.mark.parametrize("make_copy", [copy.deepcopy, saved_and_loaded])
def test_copies_of_stage_3_parameters_are_plain(ranks, make_copy):
    def check():
        def assert_plain(parameter, value):
            assert type(parameter) is nn.Parameter and parameter.requires_grad
            assert not vars(parameter) and not hasattr(parameter, "ds_tensor")
            assert parameter.untyped_storage().nbytes() == parameter.nbytes
            assert torch.equal(parameter, value)

        with zerocore.zero.Init():
            model = seeded(Net)
        settings = config_for(3, zero={"stage3_param_persistence_threshold": 13})
        with engine_for(model, settings) as engine:
            train_engine(engine, plain_loss, 1)
            weights, copies = full_weights(model), []
            assert_plain(make_copy(model.head.bias), weights["head.bias"])
            assert type(make_copy(model.head.weight.ds_tensor)) is torch.Tensor
            with model.head.register_forward_hook(lambda m, *_: copies.append(make_copy(m.weight))):
                expected = engine(batch(0, 0))
            assert_plain(copies[0], weights["head.weight"])
            with GatheredParameters(model.parameters()):
                assert_plain(pickle.loads(pickle.dumps(model.stem.weight)), weights["stem.weight"])
                whole = make_copy(model)
            for name, parameter in whole.named_parameters():
                assert_plain(parameter, weights[name])
            assert_close(whole(batch(0, 0)), expected)

    ranks(2).run(check)
