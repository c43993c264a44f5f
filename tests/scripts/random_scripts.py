"""Seeded sequences of the things that people do between an engine's calls."""

import copy
import io
import random

import torch
import torch.distributed as dist
from torch import nn

from tests.parity import OFFLOADS, Block, Net, adamw, batch, config_for, seed, sgd
from tests.scripts.gradient_edits import EDITS, READS
from tests.scripts.playing import Engine, check_script


def evaluate(run):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            run.log(run.model(batch(7, run.index)))


def evaluate_on_one_rank(run):
    if run.is_first:
        evaluate(run)


def forward_for_nothing(run):
    run.log(run.model(batch(7, run.index)))


def fail_in_forward(run):
    with run.model.blocks[1].register_forward_hook(lambda *_: 1 / 0):
        try:
            run.model(batch(7, 0))
        except ZeroDivisionError:
            return
    raise AssertionError


def evaluate_a_copy(run):
    with run.reading():
        twin, file = copy.deepcopy(run.model), io.BytesIO()
        torch.save(run.model.state_dict(), file)
    run.log(twin(batch(7, 0)))
    run.log(torch.load(io.BytesIO(file.getvalue()))["head.weight"])


def set_rate(run):
    run.optimizer.param_groups[0]["lr"] *= 0.8


def toggle_hook(run):
    if handle := run.kept.pop("hook", None):
        handle.remove()
    elif (weight := run.model.blocks[0].down.weight).requires_grad:
        run.kept["hook"] = weight.register_hook(lambda gradient: gradient * 0.25)


def lend_the_device(run):
    if isinstance(run, Engine):
        run.engine.offload_states()
        run.engine.reload_states()


# These change weights, which a graph must not hold meanwhile.


def shrink(run):
    with run.editing(run.model.stem.parameters()), torch.no_grad():
        run.model.stem.weight.mul_(0.9)
        run.model.stem.bias.data.clamp_(-0.1, 0.1)


def set_data(run):
    with run.editing([weight := run.model.blocks[0].up.weight]):
        weight.data = weight.data.flip(0)


def load_weights(run):
    seed(run.index)
    run.model.head.load_state_dict(nn.Linear(8, 3).state_dict())


def try_other_weights(run):
    with run.editing([weight := run.model.head.weight]):
        own = weight.data.clone()
        weight.data.zero_()
    evaluate(run)
    with run.editing([weight]):
        weight.data.copy_(own)


def share_memory(run):
    run.model.blocks[1].share_memory()


def freeze(run):
    layer = run.model.blocks[-1].norm
    layer.requires_grad_(not layer.weight.requires_grad)


def add_block(run):
    seed(run.index)
    run.model.blocks.append(Block())
    run.optimizer.add_param_group({"params": run.model.blocks[-1].parameters()})
    run.kept.pop("is saved", None)


def save(run):
    run.save(run.kept["folder"])
    run.kept["is saved"] = True


def load(run):
    if "is saved" in run.kept:
        run.load(run.kept["folder"])


# These need a gradient.


def _named(name, act):
    act.__name__ = name
    return act


def read_on_one_rank(read):
    def read_on_one_rank(run):
        if run.is_first:
            read(run)
        dist.barrier()

    return read_on_one_rank


def backward_again(run):
    run.backward(factor=0.5)


def start_over(owner):
    def start_over(run):
        run.zero_grad(owner)
        run.backward(factor=2)

    return _named(f"start_over({owner})", start_over)


def fail_and_retry(owner):
    def fail_and_retry(run):
        run.failed_backward(run.model.blocks[1].up)
        if owner:
            run.zero_grad(owner)
        run.backward()

    return _named(f"fail_and_retry({owner})", fail_and_retry)


def zero_grad(owner):
    return _named(f"zero_grad({owner})", lambda run: run.zero_grad(owner))


OWNERS = ("engine", "model", "optimizer", "head")
ANY_TIME = [evaluate, forward_for_nothing, fail_in_forward, evaluate_a_copy, set_rate]
NO_GRAPH = [
    *(shrink, set_data, load_weights, try_other_weights, share_memory, freeze, add_block),
    *(toggle_hook, lend_the_device, save),
]
MOMENTS = {
    "forward": [*ANY_TIME, *NO_GRAPH, load, load, evaluate_on_one_rank, zero_grad("model")],
    "backward": [*ANY_TIME, evaluate_on_one_rank, zero_grad("optimizer")],
    "step": [
        *(*ANY_TIME, *NO_GRAPH, *EDITS, *EDITS, *READS, *map(read_on_one_rank, READS)),
        *(backward_again, *map(start_over, OWNERS), *map(fail_and_retry, (None, *OWNERS))),
    ],
}


def check_random_script(number, folder):
    dice = random.Random(number)
    stage, zero = dice.choice([(stage, {}) for stage in (0, 1, 2, 3, 3)] + OFFLOADS[1:4])
    zero = zero | {
        "reduce_bucket_size": dice.choice([1, 150, 10**6]),
        "stage3_param_persistence_threshold": dice.choice([0, 0, 10]),
    }
    gas = dice.randint(1, 3)
    settings = config_for(stage, gas, zero, same_host_transport=dice.random() < 0.4)
    # A few kinds of act each, so that they meet each other, and passes repeat between them.
    kinds = {moment: dice.sample(acts, 2 + len(acts) // 10) for moment, acts in MOMENTS.items()}
    plan = [
        {moment: dice.choices(acts, k=dice.choice([0, 0, 1, 3])) for moment, acts in kinds.items()}
        for _ in range(dice.randint(6, 9))
    ]

    def script(run):
        def play(acts):
            for act in acts:
                act(run)

        run.kept["folder"] = folder
        for acts in plan:
            play(acts["forward"])
            run.backward(after_forward=lambda acts=acts: play(acts["backward"]))
            play(acts["step"])
            run.step()

    optimizer, calls_engine = dice.choice([sgd, adamw]), dice.random() < 0.7
    try:
        check_script(script, settings, optimizer, Net, calls_engine)
    except Exception as error:
        steps = ([f"{' '.join(a.__name__ for a in e[when])} <{when}>" for when in e] for e in plan)
        lines = [f"{type(error).__name__}: {error}", f"{settings}, {calls_engine=}"]
        raise AssertionError("\n".join([*lines, *map(" ".join, steps)])) from error
