"""A job that waits says where its ranks are, and ranks that can never meet raise."""

import inspect
import logging
import os
import re
import signal
import time

import psutil
import pytest
import torch.distributed as dist

from tests.parity import TRANSPORTS, Net, config_for, engine_for, plain_loss, seeded
from tests.ranks import logged
from zerocore.comm import stalls
from zerocore.comm.communicators import get_communicators
from zerocore.comm.world import name_ranks
from zerocore.engine.report.progress import SlowestRank
from zerocore.errors import RankMismatchError


def train(engine, steps):
    for index in range(steps):
        engine.backward(plain_loss(engine, dist.get_rank(), index))
        engine.step()


def here(offset):
    frame = inspect.currentframe().f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno + offset}"


def is_surveyed():
    """Whether this rank has said where it is."""
    return bool(get_communicators().stall_watch._survey)


def until_surveyed(*_):
    while not is_surveyed():
        time.sleep(3)


def messages_of(results):
    return [message for messages in results for message in messages]


@pytest.mark.parametrize("same_host", TRANSPORTS)
def test_a_slow_rank_draws_one_message_with_its_line(fresh_ranks, same_host):
    def work():
        stalls.STALL_SECONDS = 3.0
        with engine_for(seeded(Net), config_for(2, same_host_transport=same_host)) as engine:
            train(engine, 1)
            with logged() as messages:
                loss = plain_loss(engine, 0, 0)
                while dist.get_rank() == 2 and not is_surveyed():
                    time.sleep(3)
                engine.backward(loss)
            return messages, here(-2), here(-1)

    messages, (slow, *_), (waiting, *_) = zip(*fresh_ranks(3).run(work), strict=True)
    (message,) = messages_of(messages)
    assert message.splitlines()[1:] == [
        f"  rank 2: busy, at {slow}",
        f"  ranks 0, 1: waiting in backward, at {waiting}",
    ]


def test_a_rank_that_stays_inside_a_recorded_pass_is_named(fresh_ranks):
    def work():
        stalls.STALL_SECONDS = 3.0
        with engine_for(seeded(Net), config_for(3, same_host_transport=False)) as engine:
            train(engine, 4)
            if dist.get_rank() == 1:
                engine.module.blocks[0].register_forward_hook(until_surveyed)
            with logged() as messages:
                train(engine, 1)
            return messages

    (message,) = messages_of(fresh_ranks(2).run(work))
    assert re.search(r"rank 1: in forward, after \d+ of its \d+ collectives, at ", message)
    assert "rank 0: waiting in forward" in message


def test_a_stopped_rank_is_named(fresh_ranks):
    def work(stopped):
        stalls.STALL_SECONDS = 2.0
        with engine_for(seeded(Net), config_for(1)), logged() as messages:
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            else:  # Only its message lets the job go on.
                handler = logging.Handler()
                handler.emit = lambda _: psutil.Process(stopped).resume()
                logging.getLogger("zerocore").addHandler(handler)
            dist.barrier()
            return messages

    pool = fresh_ranks(2)
    message = messages_of(pool.run(work, pool.processes[1].pid))[0]
    assert "rank 1: no answer" in message
    assert "rank 0: waiting in torch.distributed.barrier" in message


@pytest.mark.parametrize(
    ("stage", "same_host", "call"), [(3, False, "backward"), (2, True, "save_checkpoint")]
)
def test_ranks_that_can_never_meet_raise(fresh_ranks, tmp_path, stage, same_host, call):
    def work():
        stalls.STALL_SECONDS = 2.0
        settings = config_for(stage, same_host_transport=same_host)
        with engine_for(seeded(Net), settings) as engine:
            train(engine, 1)
            message = None
            if dist.get_rank() == 0:
                with pytest.raises(RankMismatchError) as caught:
                    train(engine, 1) if call == "backward" else engine.save_checkpoint(tmp_path)
                message = str(caught.value)
            dist.barrier()
            return message, here(-1)

    (message, line), *_ = fresh_ranks(3).run(work)
    assert f"rank 0 in {call}" in message
    assert f"ranks 1, 2 in torch.distributed.barrier, at {line}" in message


def test_ranks_in_a_collective_of_their_own_group_are_only_slow(fresh_ranks):
    def work():
        stalls.STALL_SECONDS = 1.0
        pair = dist.new_group([1, 2])
        with engine_for(seeded(Net), config_for(2)) as engine:
            time.sleep(3 * (dist.get_rank() == 2))
            if dist.get_rank():
                dist.barrier(pair)
            train(engine, 1)
            return engine.global_steps

    assert fresh_ranks(3).run(work) == [1, 1, 1]


def test_the_breakdown_names_a_rank_that_is_always_the_slowest(ranks):
    def work():
        settings = config_for(2, wall_clock_breakdown=True)
        with engine_for(seeded(Net), settings) as engine, logged(logging.INFO) as messages:
            for _ in range(5):
                time.sleep(0.4 * dist.get_rank())
                train(engine, 1)
            return messages

    first, second = ranks(2).run(work)
    assert any("rank 1 was the slowest in the last" in message for message in first)
    assert not second


def test_ranks_that_take_turns_at_being_slow_are_not_named():
    slowest, turns = (
        SlowestRank(),
        [[20, 10, 10], [20, 10, 10], [10, 20, 10], *[[10, 10.5, 10]] * 4],
    )
    assert not any(slowest.judge((4, 5, 6), busy) for busy in turns)
    lines = [slowest.judge((4, 5, 6), [10, 10, 12]) for _ in range(3)]
    assert lines[:2] == [None, None] and lines[2].startswith("rank 6 was the slowest")


def test_many_ranks_are_named_in_few_words():
    assert (
        name_ranks([*range(500), 501, 502, *range(600, 1000)]) == "ranks 0-499, 501, 502, 600-999"
    )
