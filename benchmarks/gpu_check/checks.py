"""Every check, in the order in which they run: results first, then figures."""

from functools import partial

from benchmarks.gpu_check import engine, figures, layouts, ops, simulated, trainer
from benchmarks.gpu_check.backend_calls import counted
from benchmarks.gpu_check.fake_cluster import join_as_first_of
from benchmarks.gpu_check.layouts import Layout
from benchmarks.gpu_check.running import Check

SIMULATED_SIZES = (8, 256)


def all_checks(gpus: int) -> list[Check]:
    alone, everyone = Layout(1, layouts.as_users_do), Layout(gpus, layouts.as_users_do)
    backend, no_job = Layout(gpus, layouts.through_backend), Layout(1, layouts.no_job)
    gloo = Layout(2, layouts.sharing_over_gloo)
    nccl = Layout(2, layouts.sharing_over_nccl, is_supported=False)
    # Ranks that share a GPU take turns on it, and with NCCL each spins until its turn ends.
    shared = counted(partial(engine.parity, width=512))
    brief = counted(partial(engine.parity, width=512, is_brief=True))
    figure = partial(Check, is_figure=True, seconds=120)
    simulations = [
        figure(
            "simulated-rank",
            f"simulated rank 0 of {size}, {contender}",
            Layout(1, partial(join_as_first_of, size)),
            run,
            is_peer=run is simulated.fsdp2,
            is_isolated=True,
        )
        for size in SIMULATED_SIZES
        for contender, run in (("zerocore", simulated.ours), ("FSDP2", simulated.fsdp2))
    ]
    return [
        Check("kernels", "kernels", alone, ops.kernels, seconds=360),
        Check("huge-tensor", "one huge tensor", alone, ops.huge_tensor),
        Check("parity-alone", "parity, one rank with no backend", alone, engine.parity),
        Check("collectives", "collectives", backend, engine.collectives),
        Check("parity", "parity", backend, counted(engine.parity)),
        Check("overflow", "overflow", backend, counted(engine.overflow_matrix)),
        Check("checkpoint", "checkpoint", backend, counted(engine.checkpoint)),
        Check("shared-gloo", "parity, two ranks on one device, gloo", gloo, shared),
        Check("trainer", "Trainer saves and resumes", no_job, trainer.save_and_resume),
        Check("shared-nccl", "parity, two ranks on one device, NCCL", nccl, brief, seconds=60),
        *simulations,
        figure("planner", "planner", everyone, figures.planner),
        figure("kernel-speed", "kernel speed", alone, figures.kernel_speed),
        figure(
            "zenflow-speed", "ZenFlow against synchronous offload", alone, figures.zenflow_speed
        ),
        figure("fsdp2", "GPT against FSDP2", no_job, figures.against_fsdp2, seconds=180),
    ]
