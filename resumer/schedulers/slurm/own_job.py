"""`python -m resumer.schedulers.slurm.own_job WHAT RUN`: Slurm for rank 0 of a job that has no lead."""

from __future__ import annotations

import sys
from pathlib import Path

from resumer.errors import ResumerError
from resumer.job.spec import Job
from resumer.rundir.layout import RunDir
from resumer.schedulers.slurm.allocation import SlurmAllocation
from resumer.schedulers.slurm.queue import Slurm


def main(what: str, run: RunDir) -> str:
    if what == "other":  # What has become of the job that the run's records name
        submission = run.submission()
        return Slurm().ask([(run, submission)])[0].kind if submission else ""
    allocation = SlurmAllocation(Job(), run, can_submit=False)
    return allocation.requeue([]) if what == "requeue" else allocation.status()


if __name__ == "__main__":
    try:
        print(main(sys.argv[1], RunDir(Path(sys.argv[2]))))
    except ResumerError as error:
        sys.exit(str(error))
