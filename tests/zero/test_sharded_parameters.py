"""Stage 3 parameters outside forward: `zero.Init`, `GatheredParameters`, and misuse."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.parity import (
    TRANSPORTS,
    Block,
    Net,
    assert_nothing_gathered,
    assert_same_weights,
    batch,
    check_parity,
    config_for,
    engine_for,
    plain_loss,
    seeded,
    train_engine,
)
from zerocore.errors import RankMismatchError, UsageError
from zerocore.zero import GatheredParameters, Init, ZeroParamStatus
from zerocore.zero.bucket import Bucket


class BusyConstructor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()
        view = self.net.stem.weight.data
        self.clones = nn.ModuleList(copy.deepcopy(self.net.blocks[0]) for _ in range(2))
        self.last = Block()
        view.mul_(2)
        self.net.head.bias.data.copy_(self.net.blocks[1].up.bias.data[:3])
        self.apply(lambda m: nn.init.orthogonal_(m.weight) if m is self.clones[1].up else None)
        for parameter in self.net.blocks[2].parameters():
            nn.init.normal_(parameter, std=parameter.numel() ** -0.5)


@pytest.mark.parametrize("size", [1, 3])
def test_init_builds_the_first_ranks_model(ranks, size):
    def check():
        reference = seeded(BusyConstructor)
        torch.manual_seed(dist.get_rank())
        with Init():
            model = BusyConstructor()
        for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert parameter.numel() == 0 and isinstance(parameter, nn.Parameter)
            assert (parameter.ds_shape, parameter.ds_numel) == (expected.shape, expected.numel())
            assert parameter.ds_status is ZeroParamStatus.NOT_AVAILABLE
        assert_same_weights(model, reference, rtol=0, atol=0)
        assert len({parameter.ds_id for parameter in model.parameters()}) == len(
            reference.state_dict()
        )
        return sum(parameter.ds_tensor.numel() for parameter in model.parameters())

    total = sum(parameter.numel() for parameter in BusyConstructor().parameters())
    assert sum(ranks(size).run(check)) == total


def test_init_never_holds_many_layers(ranks):
    def check():
        layers = []
        with Init():
            for _ in range(10):
                layers.append(nn.Linear(4, 4))
                assert sum(not hasattr(layer.weight, "ds_id") for layer in layers) <= 2

    ranks(2).run(check)


def test_initialize_ends_an_open_init(ranks):
    def check():
        with engine_for(seeded(Net), config_for(3)) as engine:
            expected = train_engine(engine, plain_loss, 2)
        with Init(), engine_for(seeded(Net), config_for(3)) as engine:
            assert train_engine(engine, plain_loss, 2) == expected

    ranks(2).run(check)


def test_init_arguments(ranks):
    def check():
        for arguments, dtype in [
            ({}, torch.float32),
            ({"dtype": torch.float16}, torch.float16),
            (
                {"config_dict_or_path": {"bf16": {"enabled": True}, "train_batch_size": "auto"}},
                torch.bfloat16,
            ),
        ]:
            with Init(**arguments):
                layer = nn.Linear(4, 4)
            assert (layer.weight.dtype, layer.weight.numel()) == (dtype, 0)
        model = seeded(Net)
        Init(module=model)
        assert model.stem.weight.numel() == 0
        with engine_for(model.bfloat16(), config_for(3)):
            assert_same_weights(model, seeded(Net).bfloat16().float(), rtol=0, atol=0)
        with pytest.raises(RankMismatchError, match=r"Linear.weight of shape \[2, 4\]"), Init():
            nn.Linear(4, 2 + dist.get_rank())

    ranks(2).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
@pytest.mark.parametrize("threshold", [0, 10])
def test_gathered_parameters(ranks, same_host, threshold):
    def check():
        reference, model = seeded(Net), seeded(Net)
        zero = {"stage3_param_persistence_threshold": threshold}
        with engine_for(model, config_for(3, zero=zero, same_host_transport=same_host)) as engine:
            assert model.head.bias.numel() == (3 if threshold else 0)
            with GatheredParameters({*model.parameters(), torch.ones(1)}):
                torch.testing.assert_close(model.state_dict(), reference.state_dict())
                assert model.stem.weight.ds_status is ZeroParamStatus.AVAILABLE
                model.stem.weight.detach().cpu().numpy()
                twin = copy.deepcopy(model)
                with GatheredParameters(model.stem.weight):
                    torch.testing.assert_close(engine(batch(0, 0)), reference(batch(0, 0)))
                model.stem.weight.data.zero_()  # Dropped, as there is no modifier.
            torch.testing.assert_close(twin(batch(0, 0)), reference(batch(0, 0)))

            with GatheredParameters(model.head.parameters(), modifier_rank=2):
                for parameter in model.head.parameters():
                    nn.init.constant_(parameter, dist.get_rank())
            for parameter in reference.head.parameters():
                nn.init.constant_(parameter, 2)
            assert_nothing_gathered(engine)
            torch.testing.assert_close(engine(batch(0, 0)), reference(batch(0, 0)))
        with GatheredParameters(model.parameters()):  # Also after `destroy`.
            torch.testing.assert_close(model.state_dict(), reference.state_dict())

    ranks(3).run(check)


def test_a_parameter_can_be_resized_before_initialize(ranks):
    def check():
        with Init():
            table = nn.Embedding(4, 2)
        with GatheredParameters(table.weight, modifier_rank=0):
            table.weight.data = torch.full((50, 2), 1.0 + dist.get_rank())
        with engine_for(table, config_for(3)) as engine:
            assert engine(torch.tensor([49])).tolist() == [[1, 1]]

    ranks(2).run(check)


def test_using_a_released_parameter_raises_with_its_name(ranks):
    def check():
        with engine_for(Net(), config_for(3)) as engine:
            weight = engine.module.head.weight
            for use in (
                weight.norm,
                lambda: torch.cat([weight, weight]),
                lambda: weight.data.float().sum(),
                lambda: copy.deepcopy(weight),
                lambda: setattr(weight, "data", torch.ones(3, 8)),
            ):
                with pytest.raises(UsageError, match=r"head.weight .*GatheredParameters"):
                    use()
            assert "head.weight" in repr(weight)

    ranks(2).run(check)


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_few_blocks_are_whole_at_any_moment(ranks, same_host):
    def check():
        model, counts = Net(depth=8), []

        def count(*_):
            counts.append(sum(b.up.weight.ds_status.name == "AVAILABLE" for b in model.blocks))

        model.blocks[2:6].requires_grad_(False)
        for block in model.blocks:
            block.down.register_forward_hook(count)
            block.up.register_full_backward_hook(count)
        with engine_for(model, config_for(3, same_host_transport=same_host)) as engine:
            train_engine(engine, plain_loss, 2)
        assert len(counts) == 32 and 1 <= max(counts) <= 2

    ranks(2).run(check)


def embedder():
    return nn.Sequential(nn.Embedding(5, 8), Block())


def embedding_loss(model, rank, index):
    return model(batch(rank, index).argmax(1) % 5).square().mean()


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_backward_does_not_all_gather_an_embedding(ranks, same_host):
    def check():
        in_backward, unshard = set(), Bucket.unshard

        def note(bucket, backward):
            if backward:
                in_backward.add(bucket.plan.infos[0].unit)
            unshard(bucket, backward)

        with mock.patch.object(Bucket, "unshard", note):
            check_parity(embedder, config_for(3, 2, same_host_transport=same_host), embedding_loss)
        assert in_backward == {"1"}

    ranks(2).run(check)


def test_a_gradient_hook_reads_the_real_weight(ranks):
    def check():
        model, seen = seeded(embedder), []
        weight, expected = model[0].weight, model[0].weight.detach().clone()
        with engine_for(model, config_for(3, same_host_transport=False)) as engine:
            torch.autograd.grad(embedding_loss(engine, 0, 0), weight)
            assert_nothing_gathered(engine)
            weight.register_hook(lambda _: seen.append(weight.detach().clone()))
            engine.backward(embedding_loss(engine, 0, 0))
            assert_nothing_gathered(engine)
        torch.testing.assert_close(seen, [expected], rtol=0, atol=0)

    ranks(2).run(check)


def test_training_goes_on_after_an_exception_in_forward_or_backward(ranks):
    def fail(*_):
        raise ZeroDivisionError

    def check():
        histories = []
        for interrupted in (False, True):
            with engine_for(seeded(Net), config_for(3)) as engine:
                layer = engine.module.blocks[1].up
                hooks = (layer.register_forward_hook, layer.register_full_backward_hook)
                for register in hooks if interrupted else ():
                    with register(fail), pytest.raises(ZeroDivisionError):
                        engine.backward(plain_loss(engine, 0, 9))
                    engine.zero_grad()
                histories.append(train_engine(engine, plain_loss, 2))
                assert_nothing_gathered(engine)
        assert histories[0] == histories[1]

    ranks(2).run(check)


def test_an_in_place_change_to_a_saved_activation_still_raises(ranks):
    def check():
        with engine_for(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), config_for(3)) as engine:
            output = engine(batch(0, 0))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                engine.backward(output.mul_(2).sum())

    ranks(1).run(check)
