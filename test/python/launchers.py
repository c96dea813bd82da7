"""Starts Headwater's programs as the ranks of a job on this machine."""

import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from conftest import USER_CACHE
from programs import Programs

# What srun sets, with MPICH's launcher in the place of Slurm's own PMI.
AS_SLURM = 'SLURM_PROCID=$PMI_RANK SLURM_STEP_NUM_TASKS=$PMI_SIZE SLURM_LOCALID=$PMI_RANK exec "$@"'
# NCCL takes two ranks on one GPU only from different hosts.
AS_HOSTS = 'NCCL_HOSTID=host$RANK$PMI_RANK$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo exec "$@"'


def find_mpiexec(flavour):
    path = shutil.which("mpiexec", path=USER_CACHE / flavour / "bin")
    if not path:
        pytest.skip(f"utils/setup --tests installs {flavour}")
    return path


def get_launch_line(launcher, ranks):
    if launcher == "torchrun":
        local = ["--standalone", "--local-addr", "127.0.0.1", "--monitor-interval", "0.1"]
        line = [sys.executable, "-m", "torch.distributed.run", *local, f"--nproc-per-node={ranks}"]
        return [*line, "--no-python", "--"]
    if launcher == "openmpi":
        shared_memory = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
        return [find_mpiexec(launcher), "--oversubscribe", "--allow-run-as-root", *shared_memory, "-n", str(ranks)]
    line = [find_mpiexec("mpich"), "-n", str(ranks)]
    return [*line, "env", "-u", "MPI_LOCALRANKID", "sh", "-c", AS_SLURM, "sh"] if launcher == "slurm" else line


@dataclass
class Job(Programs):
    """The same programs, of which those that train do so on several ranks."""

    launch_line: list[str]

    def command_line(self, command, *arguments):
        line = super().command_line(command, *arguments)
        return self.launch_line + line if command in ("train", "headwater-run") else line


def on_ranks(programs, ranks, launcher=None):
    """Machines with a GPU have PyTorch, but need not have MPI."""
    is_gpu = programs.device == "cuda"
    line = get_launch_line(launcher or ("torchrun" if is_gpu else "mpich"), ranks)
    return Job(programs.folder, programs.device, [*line, "sh", "-c", AS_HOSTS, "sh"] if is_gpu else line)


def find_ranks(program):
    """The processes that run a program in the current folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "exe").samefile(program) and (process / "cwd").samefile(os.curdir):
                found.append(int(process.name))
        except OSError:
            continue
    return sorted(found)
