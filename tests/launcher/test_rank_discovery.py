import os

import pytest
import torch.distributed as dist
from torch import nn

import zerocore
from zerocore.comm.environment import discover_rank_environment
from zerocore.errors import ConfigError

RENDEZVOUS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_JOB_NODELIST=gpu[03-04]"
SRUN = (
    "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=2 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),3 SLURM_STEP_NODELIST=gpu[03,05-06]-ib,login"
)
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"


def set_environment(text):
    os.environ.clear()
    os.environ.update(assignment.split("=") for assignment in text.split())


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=a MASTER_PORT=7", "1 2 0 a 7"),
        ("RANK=0 WORLD_SIZE=1", "0 1 0 127.0.0.1 1234"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost", "1 2 1 localhost 1234"),
        (SRUN, "6 7 2 gpu03-ib 1234"),
        (f"{SRUN} PMI_RANK=6 PMI_SIZE=7 WORLD_SIZE=7 MASTER_PORT=9", "6 7 2 gpu03-ib 9"),
        (f"{SRUN} RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 MASTER_ADDR=a", "9 16 1 a 1234"),
        (f"{SRUN} {OPEN_MPI} MASTER_ADDR=a", "3 4 1 a 1234"),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", "3 4 1 127.0.0.1 1234"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MASTER_ADDR=a", "1 2 0 a 1234"),
    ],
)
def test_missing_variables_are_filled_in(environment, expected):
    set_environment(environment)
    assert discover_rank_environment(default_port=1234)
    assert [os.environ[name] for name in RENDEZVOUS] == expected.split()


@pytest.mark.parametrize(("port", "launcher_serves"), [(7, True), (8, False)])
def test_rank_0_serves_a_port_that_the_script_chose(port, launcher_serves):
    launcher = "ZEROCORE_STORE_PORT=7 TORCHELASTIC_USE_AGENT_STORE=True"
    set_environment(f"RANK=0 WORLD_SIZE=1 {launcher} MASTER_PORT={port}")
    discover_rank_environment()
    assert ("TORCHELASTIC_USE_AGENT_STORE" in os.environ) == launcher_serves


def test_slurm_gives_the_number_of_local_ranks():
    set_environment(SRUN)
    discover_rank_environment()
    assert os.environ["LOCAL_WORLD_SIZE"] == "3"


@pytest.mark.parametrize(
    ("environment", "use_mpi"),
    [
        ("", True),
        ("MASTER_ADDR=a MASTER_PORT=1 LOCAL_RANK=-1 RANK=", True),
        (SBATCH, True),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0", True),
        (OPEN_MPI, False),
    ],
)
def test_a_lone_process_is_left_alone(environment, use_mpi):
    set_environment(environment)
    before = dict(os.environ)
    assert not discover_rank_environment(use_mpi=use_mpi)
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("RANK=1", "RANK=1 but no WORLD_SIZE"),
        (f"{SBATCH} WORLD_SIZE=8", "WORLD_SIZE=8 but no RANK"),
        ("LOCAL_RANK=1", "LOCAL_RANK=1 but no RANK"),
        ("RANK=2 WORLD_SIZE=2", "RANK is '2'.* from 0 to 1"),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE is 'two'"),
        (OPEN_MPI, "MASTER_ADDR is not set"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=a", "LOCAL_RANK is not set"),
        ("RANK=0 WORLD_SIZE=1 MASTER_PORT=http", "MASTER_PORT is 'http'"),
    ],
)
def test_a_half_set_environment_is_explained_and_unchanged(environment, message):
    set_environment(environment)
    before = dict(os.environ)
    with pytest.raises(ConfigError, match=message):
        discover_rank_environment()
    assert dict(os.environ) == before


def test_a_group_of_one_in_a_larger_job_is_refused(fresh_ranks):
    def check():
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        arguments = {"model": nn.Linear(2, 2), "config": {"train_batch_size": 2}}
        for call in (zerocore.zero.Init, lambda: zerocore.initialize(**arguments)):
            with pytest.raises(ConfigError, match=r"WORLD_SIZE is 2, .* group of one"):
                call()
        os.environ["WORLD_SIZE"] = "1"
        return zerocore.initialize(**arguments)[0].world_size

    assert fresh_ranks(2).run(check) == [1, 1]
