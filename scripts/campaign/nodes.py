"""Preempt one job that has all nodes of the lab, and count the calls to Slurm that it makes."""

import collections
import os
import shutil
import subprocess
import sys

from campaign.victim import LAB, Victim

from resumer.control.status import status_of

COMMANDS = ("sbatch", "srun", "squeue", "scontrol", "sinfo", "sacct", "sacctmgr", "scancel")


def campaign(folder, chance, faults):
    nodes = int(subprocess.check_output([LAB, "run", "sinfo", "-h", "-p", "low", "-o", "%D"]))
    (folder / "bin").mkdir()
    for name in COMMANDS:
        count = f'[ -z "$SLURM_JOB_ID" ] || echo {name} >>{folder}/calls'
        (folder / "bin" / name).write_text(f'#!/bin/sh\n{count}\nexec {shutil.which(name)} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}/bin:{os.environ['PATH']}"
    # The ranks share this machine's cores, so a step and a save take long.
    subprocess.run([LAB, "root", "scontrol", "update", "PartitionName=low", "GraceTime=120"], check=True)
    victim = Victim(folder, "wide", 4, lab=True)
    text = victim.job.read_text().replace("nodes: 3", f"nodes: {nodes}")
    victim.job.write_text(text.replace("hang_timeout:", "x-hang_timeout:"))
    victim.start(held=True)
    try:
        victim.wait_for(lambda: victim.training() or not victim.active(), "training")
        preemption = [
            "sbatch",
            "-p",
            "high",
            f"-N{nodes}",
            "--exclusive",
            "-o",
            "/dev/null",
            "--wrap",
            "true",
        ]
        subprocess.run([LAB, "run", *preemption], check=True)
        victim.wait_for(lambda: victim.attempt() > 1 or not victim.active(), "the requeue")
        victim.finish()
    finally:
        victim.stop()
    reasons = [record.reason for record in victim.records()]
    if reasons != ["preempted", "completed"] or not status_of(victim.run).exact:
        sys.exit(f"FAILED: {victim.run.path} is not exact, or its attempts have ended as {reasons}.")
    print(f"The job on {nodes} nodes was preempted, and its resume is proved. Its calls to Slurm:")
    return collections.Counter((folder / "calls").read_text().split())
