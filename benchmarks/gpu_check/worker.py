"""Runs the checks that run.py names, and leaves the findings of each in a file."""

import json
import logging
import sys
from pathlib import Path

import torch.distributed as dist

import zerocore
from benchmarks.gpu_check import engine, ops, targets
from benchmarks.gpu_check.findings import Job

ON_ALL_RANKS = {
    "collectives": engine.collectives,
    "parity": engine.parity,
    "overflow": engine.overflow_matrix,
    "checkpoint": engine.checkpoint,
    "planner": targets.planner,
}
ALONE = {
    "kernels": ops.kernels,
    "huge-tensor": ops.huge_tensor,
    "kernel-speed": targets.kernel_speed,
    "zenflow-speed": targets.zenflow_speed,
    "fsdp2": targets.against_fsdp2,
}


def main(job: Job, names: list[str]) -> None:
    zerocore.utils.logger.setLevel(logging.ERROR)
    zerocore.init_distributed(timeout=120)
    for name in names:
        findings = list((ON_ALL_RANKS | ALONE)[name](job))
        dist.barrier()  # It has passed only if it has on every rank.
        if dist.get_rank() == 0:
            Path(job.folder, f"{name}.json").write_text(json.dumps(findings))
        dist.barrier()
        zerocore.get_accelerator().empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), sys.argv[2:])
