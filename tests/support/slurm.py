"""Do to a project's job what the lab's other users and its operators might."""

import os
import shutil

from tests.support.project import LAB, wait_for

ONE_NODE = {"nodes": 1, "procs_per_node": 3}
"""Where the number of nodes is beside the point. Each node imports torch."""


def job_id(project):
    return project.run.submission().job_id


def preempt(project, *options, seconds=0):
    command = f"sleep {seconds}"
    options = options or ["--nodes=3"]
    return project.call(
        "sbatch", "--parsable", "-p", "high", "--exclusive", *options, "-o", "/dev/null", "--wrap", command
    ).stdout.strip()


def finish(project, status=0):
    project.submit("--wait", status=status)


def queue(project):
    return project.call("squeue", "--noheader", "--format=%i %T").stdout.strip()


def assert_idle(project):
    wait_for(lambda: not queue(project), lambda: queue(project))
    project.assert_nothing_left()


def lab_do(*args):
    assert os.spawnv(os.P_WAIT, LAB[0], [LAB[0], *args]) == 0


def shim(project, name, text):
    """A command in front of Slurm's own."""
    (project.folder / "bin").mkdir(exist_ok=True)
    (path := project.folder / "bin" / name).write_text(
        f'#!/bin/bash\n{text}\nexec {shutil.which(name)} "$@"\n'
    )
    path.chmod(0o755)
    project.env["PATH"] = f"{path.parent}:{os.environ['PATH']}"


def assert_saved_early_in_the_grace_time(project, step):
    """Slurm sends TERM to the batch script only once that time is over."""
    project.wait_for(lambda: project.run.attempt(1).record().ended, "the stop")
    assert project.run.attempt(1).record().end_step == step
    story = project.run.lead_log.read_text().rpartition("attempt 1 starts")[2].partition("attempt 1 ended")[0]
    assert "the batch script got SIGTERM" not in story
    tracking = project.call("scontrol", "show", "config").stdout
    assert ("proctrack/cgroup" in tracking) == os.path.exists("/sys/fs/cgroup/freezer/cgroup.procs")


def wait_for_steps(lab, attempt):
    def under_way():
        progress = lab.run.attempt(attempt).progress()
        return progress and progress.step > progress.start_step

    lab.wait_for(under_way, f"attempt {attempt} to make a step")
