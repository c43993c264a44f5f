"""Windows that the script shapes: `coalesce_grad_reduction`, and counting micro-batches itself."""

import pytest
import torch
import torch.distributed as dist

import zerocore
from tests import parity
from tests.parity import Net, config_for, engine_for, plain_loss, seeded, sgd
from zerocore.compat.comm import reset_log
from zerocore.errors import UsageError
from zerocore.utils import safe_get_full_grad


def reductions():
    summary = zerocore.comm.log_summary(return_dict=True)["summary"]
    rows = [
        *summary.get("reduce_scatter_tensor", {}).values(),
        *summary.get("all_reduce", {}).values(),
    ]
    return sum(row["count"] for row in rows)


@pytest.mark.parametrize("same_host", parity.TRANSPORTS)
@pytest.mark.parametrize("stage", parity.STAGES)
def test_a_block_of_backward_calls_is_reduced_once(ranks, stage, same_host):
    def run():
        reference = seeded(Net)
        sum(plain_loss(reference, rank, i) / 6 for rank in range(2) for i in range(3)).backward()
        first_gradient = reference.head.weight.grad
        reference.zero_grad()
        parity.train_reference(reference, plain_loss, sgd(reference.parameters()), 4, gas=3)

        config = config_for(stage, same_host_transport=same_host, comms_logger={"enabled": True})
        with engine_for(seeded(Net), config) as engine:
            for step in range(4):
                reset_log()
                with engine.coalesce_grad_reduction():
                    for index in range(3 * step, 3 * step + 3):
                        engine.backward(plain_loss(engine, dist.get_rank(), index) / 3)
                    assert reductions() == 0
                assert reductions() == len(engine.train_state.model.trained_buckets)
                if step == 0:
                    weight = engine.module.head.weight
                    torch.testing.assert_close(safe_get_full_grad(weight), first_gradient)
                    torch.testing.assert_close(weight.grad.clone(), first_gradient)
                engine.step()
            parity.assert_same_weights(engine.module, reference)

    ranks(2).run(run)


def test_misuse_is_named_and_the_ranks_may_differ(ranks):
    def run():
        reference = seeded(Net)
        (plain_loss(reference, 0, 0) / 2).backward()
        sgd(reference.parameters()).step()
        with engine_for(seeded(Net), config_for(1, gradient_clipping=0)) as engine:
            with engine.coalesce_grad_reduction():
                for block in (engine.no_sync, engine.coalesce_grad_reduction):
                    with pytest.raises(UsageError, match="cannot be nested"), block():
                        pass
                with pytest.raises(UsageError, match="inside no_sync"):
                    engine.step()
                engine.backward(plain_loss(engine, 0, 1))
            engine.zero_grad()
            with engine.coalesce_grad_reduction():
                if dist.get_rank() == 0:
                    engine.backward(plain_loss(engine, 0, 0))
            engine.step()
            parity.assert_same_weights(engine.module, reference)

    ranks(2).run(run)


def test_an_unmanaged_window_counts_the_samples_that_it_had(ranks):
    def run():
        samples = []
        with engine_for(
            seeded(Net), config_for(2, 2, managed_gradient_accumulation=False)
        ) as engine:
            for backwards in (3, 1):
                for index in range(backwards):
                    engine.backward(plain_loss(engine, 0, index))
                engine.step()
                samples.append(engine.global_samples)
        return samples

    assert ranks(2).run(run) == [[3 * 4 * 2, 4 * 4 * 2]] * 2
