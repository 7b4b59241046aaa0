"""Each rank finds its own place in Slurm's variables, as libraries read them."""

import json

import pytest

READS = """
import json, os, sys, torch, submitit
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.utilities import rank_zero_only
from submitit.slurm.slurm import SlurmJobEnvironment

lightning, job = SLURMEnvironment(), SlurmJobEnvironment()
lightning.validate_settings(num_devices=2, num_nodes=1)
torch.distributed.init_process_group(
    "gloo", "tcp://127.0.0.1:29518", rank=job.global_rank, world_size=job.num_tasks
)
seen = {
    "forked": "resumer.supervisor.agent" in sys.orig_argv,
    "lightning": [lightning.global_rank(), lightning.local_rank(), lightning.node_rank(), lightning.world_size()],
    "submitit": [job.global_rank, job.local_rank, job.node, job.num_tasks],
    "at import": rank_zero_only.rank,
    "others": [os.environ[f"SLURM_{name}"] for name in ("NPROCS", "STEP_TASKS_PER_NODE", "GTIDS", "CPUS_PER_TASK")],
}
open(f"seen-{os.environ['RANK']}", "w").write(json.dumps(seen))
"""


@pytest.mark.long
@pytest.mark.parametrize("restart", ["warm", "cold"])
def test_lightning_and_submitit_see_one_task_for_each_rank(lab, restart):
    (lab.folder / "reads.py").write_text(READS)
    lab.job(script="reads.py", nodes=1, procs_per_node=2, cpus_per_proc=1, restart=restart, retries=0)
    lab.submit("--wait")
    for rank in range(2):
        assert json.loads((lab.folder / f"seen-{rank}").read_text()) == {
            "forked": restart == "warm",
            "lightning": [rank, rank, 0, 2],
            "submitit": [rank, rank, 0, 2],
            "at import": rank,
            "others": ["2", "2", "0,1", "1"],
        }


SAYS = """
import os, torch
names = ("PROCID", "LOCALID", "NODEID", "NTASKS", "TASKS_PER_NODE", "JOB_NODELIST")
open(f"said-{os.environ['RANK']}", "w").write(" ".join(os.environ[f"SLURM_{name}"] for name in names))
"""


def test_a_local_run_in_an_interactive_job_gets_them_too(project):
    (project.folder / "says.py").write_text(SAYS)
    project.env |= {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "SLURM_JOB_NODELIST": "here"}
    project.job(script="says.py", nodes=2, procs_per_node=2, retries=0).submit()
    said = [(project.folder / f"said-{rank}").read_text() for rank in range(4)]
    assert said == [f"{rank} {rank % 2} {rank // 2} 4 2(x2) here" for rank in range(4)]
