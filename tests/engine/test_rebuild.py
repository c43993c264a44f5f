"""Changing the model or the optimizer after `initialize` gives PyTorch's result."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef

import zerocore
from tests.checkpoint.runs import assert_same, state_of
from tests.engine.changes import (
    BF16,
    CHANGES,
    ZENFLOW,
    add_block,
    drop_group,
    freeze,
    partly_frozen,
    regroup,
    remove_block,
    toggle_adapter,
    unfreeze,
    without_stem,
)
from tests.parity import (
    OFFLOADS,
    PLACEMENTS,
    STAGES,
    Block,
    Net,
    adamw,
    assert_nothing_gathered,
    assert_same_weights,
    batch,
    config_for,
    engine_for,
    full_weights,
    plain_loss,
    seed,
    seeded,
    sgd,
    train_engine,
)
from tests.ranks import logged
from zerocore.errors import RankMismatchError, UsageError
from zerocore.zero.model import ShardedModel
from zerocore.zero.store import Store


def run_script(model, optimizer, changes, ranks, batches, backward, step, call=None):
    """`changes` has a function for some (batch, moment). `ranks` are played in turn."""

    def change(index, moment):
        if function := changes.get((index, moment)):
            seed(index)
            function(model, optimizer)

    for index in batches:
        change(index, "forward")
        losses = [plain_loss(call or model, rank, index) for rank in ranks]
        change(index, "backward")
        for loss in losses:
            backward(loss)
        change(index, "step")
        step(index)


def check_script(config, changes, make_optimizer, steps, calls_engine=True, engine_backward=True):
    gas, size = config["gradient_accumulation_steps"], dist.get_world_size()
    reference, norms, batches = seeded(partly_frozen), [], range(steps * gas)
    plain = without_stem(make_optimizer)(reference.parameters())

    def plain_step(index):
        if (index + 1) % gas == 0:
            listed = [each for group in plain.param_groups for each in group["params"]]
            norms.append(nn.utils.clip_grad_norm_(listed, 1.0).item())
            plain.step()
            plain.zero_grad()

    def plain_backward(loss):
        (loss / (gas * size)).backward()

    run_script(reference, plain, changes, range(size), batches, plain_backward, plain_step)

    model = seeded(partly_frozen)
    with engine_for(model, config, without_stem(make_optimizer)) as engine:

        def step(index):
            engine.step()
            if (index + 1) % gas == 0:
                assert engine.get_global_grad_norm().item() == pytest.approx(norms.pop(0), 1e-4)

        backward = engine.backward if engine_backward else torch.Tensor.backward
        rank, call = [dist.get_rank()], engine if calls_engine else model
        run_script(model, engine.optimizer, changes, rank, batches, backward, step, call)
        assert not norms
        assert_nothing_gathered(engine)
        assert_same_weights(model, reference)


@pytest.mark.parametrize(("stage", "zero"), PLACEMENTS)
def test_each_change_between_steps(ranks, stage, zero):
    functions = [*CHANGES, drop_group, toggle_adapter, freeze]
    changes = {(1 + index, "forward"): function for index, function in enumerate(functions)}
    config = config_for(stage, 1, zero, same_host_transport=False)
    ranks(3).run(check_script, config, changes, adamw, steps=14)
    ranks(2).run(check_script, config | {"same_host_transport": True}, changes, sgd, steps=14)


@pytest.mark.parametrize("number", range(30))
def test_random_changes_at_any_moment(ranks, number):
    dice = random.Random(number)
    stage, zero = dice.choice([(stage, {}) for stage in (0, 1, 2, 3, 3, 3)] + OFFLOADS)
    zero = zero | {
        "reduce_bucket_size": dice.choice([1, 150, 10**6]),
        "stage3_param_persistence_threshold": dice.choice([0, 0, 10]),
    }
    gas, moments = dice.randint(1, 3), ("forward", "backward", "step")
    config = config_for(stage, gas, zero, same_host_transport=dice.random() < 0.4)
    changes = {
        (dice.randrange(3 * gas), dice.choice(moments)): dice.choice(CHANGES) for _ in range(6)
    }
    style = dice.random() < 0.6, dice.random() < 0.6
    optimizer = dice.choice([sgd, adamw])
    ranks(dice.choice([2, 3])).run(check_script, config, changes, optimizer, 3, *style)


def test_a_group_that_the_fused_step_cannot_take(ranks):
    def add_amsgrad(model, optimizer):
        stem = model.stem.requires_grad_().parameters()
        optimizer.add_param_group({"params": stem, "amsgrad": True})

    ranks(2).run(check_script, config_for(3), {(2, "forward"): add_amsgrad}, adamw, steps=4)


def test_with_hpz(ranks):
    config = config_for(3, 2, {"zero_hpz_partition_size": 2})
    changes = {(1, "forward"): add_block, (2, "backward"): unfreeze, (3, "step"): remove_block}
    ranks(4).run(check_script, config, changes, adamw, steps=3)


@pytest.mark.parametrize(("stage", "zero"), [*PLACEMENTS, (2, ZENFLOW), (3, ZENFLOW)])
def test_all_other_state_keeps_every_bit(ranks, stage, zero):
    def check():
        model, config = seeded(partly_frozen), config_for(stage, 2, zero, **BF16)
        with engine_for(model, config, adamw) as engine:
            train_engine(engine, plain_loss, 3)  # ZenFlow has a result pending, and a sum.
            before = state_of(engine)
            shared = engine.train_state.optimizer.shared_state()
            model.head.requires_grad_(False)
            unfreeze(model, engine.optimizer)
            engine(batch(0, 0))
            after = state_of(engine)
            unfrozen = {key for key in before if str(key).startswith("blocks.1")}
            assert len(unfrozen) == 6 and ("blocks.1.up.weight", "master") in after
            for key in before.keys() - unfrozen:
                assert_same(after[key], before[key])
            assert engine.train_state.optimizer.shared_state() == shared

    ranks(3).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_a_new_module_takes_the_first_ranks_values_and_a_removed_one_stays_usable(ranks, stage):
    def check():
        model = seeded(partly_frozen)
        with engine_for(model, config_for(stage), without_stem(sgd)) as engine:
            removed, expected = model.stem, seeded(Net).stem(batch(0, 0))
            seed(dist.get_rank())
            with zerocore.zero.Init(enabled=stage == 3):
                model.stem = nn.Linear(8, 8)
            with logged() as warnings:
                engine(batch(0, 0))
            assert dist.get_rank() or stage or "stem.weight is new, and in none" in warnings[0]
            first = seeded(lambda: nn.Linear(8, 8))
            assert torch.equal(full_weights(model)["stem.weight"], first.weight)
            assert torch.equal(removed(batch(0, 0)), expected)
            assert not hasattr(removed.weight, "ds_id")

    ranks(2).run(check)


@pytest.mark.parametrize("same_host", [True, False])
def test_a_new_expert_may_be_shared_by_a_new_group(ranks, same_host):
    def check():
        model, rank = seeded(Net), dist.get_rank()
        with engine_for(model, config_for(3, same_host_transport=same_host), adamw) as engine:
            train_engine(engine, plain_loss, 1)
            group = [1, 2] if rank else [0]
            model.blocks.append(
                zerocore.mark_local(nn.Sequential(*(Block() for _ in group)), group)
            )
            engine.optimizer.add_param_group({"params": model.blocks[-1].parameters()})
            for _ in range(2):
                train_engine(engine, plain_loss, 1)
                regroup(model, engine.optimizer)
            weights = full_weights(model)
            return weights["blocks.3.0.up.weight"].tolist(), weights["head.weight"].tolist()

    experts, heads = zip(*ranks(3).run(check), strict=True)
    assert experts[0] != experts[1] == experts[2] and heads[0] == heads[1] == heads[2]


class Averaging(Net):
    """Assigns a new frozen parameter in forward, as some codebooks do, and not on every rank."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        output = super().forward(x)
        if dist.get_rank():
            self.mean = nn.Parameter(output.detach().mean(0), requires_grad=False)
        return output


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_parameters_and_other_engines_that_come_late_are_left_alone(ranks, stage, tmp_path):
    def check():
        config = config_for(stage, zero={"stage3_param_persistence_threshold": 3}, **BF16)
        with engine_for(seeded(Averaging), config) as engine:
            train_engine(engine, plain_loss, 2)
            assert engine.module.mean.any() == bool(dist.get_rank())

        model = seeded(partly_frozen)
        with engine_for(model, config) as engine, engine_for(Net(), config) as other:
            model.average, model.other = seeded(Block).requires_grad_(False), other
            unfreeze(model, None)
            for each in (engine, other):
                train_engine(each, plain_loss, 1)
            assert_same(model.average.up.weight, seeded(Block).up.weight)
            del model.other
            engine.save_checkpoint(tmp_path)

        model = seeded(Net)
        model.average = Block().requires_grad_(False)  # This time it is the engine's.
        with engine_for(model, config) as engine:
            engine.load_checkpoint(tmp_path)
            expected = seeded(Block).up.weight.bfloat16().float()
            assert_same(full_weights(model)["average.up.weight"], expected)

    ranks(2).run(check)


def test_zero_grad_clears_parameters_outside_the_optimizer_too(ranks):
    def check():
        with engine_for(seeded(Net), config_for(2), without_stem(sgd)) as engine:
            train_engine(engine, plain_loss, 1)
            assert engine.module.stem.weight.grad is not None
            engine.zero_grad()
            assert engine.module.stem.weight.grad is None

    ranks(1).run(check)


@pytest.mark.parametrize(("stage", "bf16"), [(2, False), (3, True)])
def test_a_rebuild_frees_the_old_buffers_as_it_goes(ranks, stage, bf16):
    def check():
        model, live, peaks = nn.Sequential(*(nn.Linear(8, 8) for _ in range(20))), [], []
        allocate = Store._allocate

        def counted(store, name):
            tensor = allocate(store, name)
            live.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
            peaks.append(sum(size for storage, size in live if not storage.expired()))
            return tensor

        config = config_for(stage, bf16={"enabled": bf16}, same_host_transport=False)
        with mock.patch.object(Store, "_allocate", counted), engine_for(model, config, adamw) as e:
            x = batch(0, 0).to(model[0].weight.dtype)
            for step in range(2):
                e.backward(e(x).sum())
                e.step()
                if step == 0:
                    steady, group = peaks[-1], e.optimizer.param_groups[0]
                    group["params"] = [layer.weight for layer in model]  # Without the biases.
        assert max(peaks) < 1.1 * steady and peaks[-1] <= steady

    ranks(2).run(check)


def test_a_new_block_is_checkpointed_too(ranks):
    def check():
        model, calls = seeded(Net), []
        config = config_for(3, activation_checkpointing={"enabled": True})
        with engine_for(model, config) as engine:
            add_block(model, engine.optimizer)
            model.blocks[1].up.register_forward_hook(lambda *_: calls.append(1))
            train_engine(engine, plain_loss, 1)
        assert len(calls) == 2

    ranks(2).run(check)


@pytest.mark.parametrize("stage", [0, 3])
def test_only_a_change_of_parameters_costs_a_rebuild(ranks, stage):
    def check():
        model = seeded(partly_frozen)
        spy = mock.patch.object(
            ShardedModel, "rebuild", autospec=True, side_effect=ShardedModel.rebuild
        )
        with engine_for(model, config_for(stage)) as engine, spy as rebuild:
            model.head.requires_grad_(False)
            train_engine(engine, plain_loss, 1)
            model.head.requires_grad_(True)
            model.blocks[0] = checkpoint_wrapper(model.blocks[0])
            model.blocks.append(nn.Identity())
            swapped = {"module.head.bias": torch.zeros(3, requires_grad=True)}
            torch.func.functional_call(engine, swapped, batch(0, 0))
            train_engine(engine, plain_loss, 1)
            assert rebuild.call_count == 0
            unfreeze(model, engine.optimizer)
            with torch.no_grad():
                engine(batch(0, 0))
            assert rebuild.call_count == 0
            train_engine(engine, plain_loss, 3)
            assert rebuild.call_count == 1

    ranks(2).run(check)


@pytest.mark.parametrize("stage", STAGES)
def test_a_change_on_some_ranks_is_named_on_all(ranks, stage):
    def check():
        for change, message in [
            (add_block, r"rank 1 in a rebuild \(blocks.1.norm.weight was added\)"),
            (unfreeze, r"blocks.1.norm.weight was unfrozen"),
            (regroup, "parameter groups were changed"),
        ]:
            with engine_for(partly_frozen(), config_for(stage)) as engine:
                if engine.global_rank == 1:
                    change(engine.module, engine.optimizer)
                with pytest.raises(RankMismatchError, match=message):
                    train_engine(engine, plain_loss, 1)

    ranks(2).run(check)


def test_a_refused_change_loses_nothing(ranks):
    def check():
        model = seeded(Net)
        with engine_for(model, config_for(3), adamw) as engine:
            train_engine(engine, plain_loss, 1)
            before = copy.deepcopy(state_of(engine))
            for make, error, message in [
                (lambda: nn.Linear(2, 2 + dist.get_rank()), RankMismatchError, "extra.weight"),
                (lambda: nn.Linear(2, 2, device="meta"), UsageError, "on the meta device"),
            ]:
                model.extra = make()
                with pytest.raises(error, match=message):
                    engine(batch(0, 0))
            with (
                zerocore.zero.GatheredParameters(model.parameters()),
                pytest.raises(UsageError, match="Leave GatheredParameters"),
            ):
                engine.step()
            del model.extra
            assert_same(state_of(engine), before)
            train_engine(engine, plain_loss, 1)

    ranks(2).run(check)
