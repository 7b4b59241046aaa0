"""`python -m resumer.supervisor.evaluation RUN ID STEP`: run the script of `after_checkpoint` for one checkpoint."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from resumer.checkpoint import check
from resumer.errors import Damaged, ResumerError
from resumer.ipc import network, processes
from resumer.job import placeholders, secrets
from resumer.job.load import load_recorded
from resumer.job.spec import AfterCheckpoint, Job
from resumer.mirror.sender import Sender
from resumer.rundir import code_snapshot, evaluations, files, presence
from resumer.rundir.evaluations import MOST_TRIES, Evaluation, Stage
from resumer.rundir.layout import RunDir
from resumer.schedulers.base import clean_environment
from resumer.schedulers.evaluations import carrier_of
from resumer.schedulers.slurm import commands
from resumer.supervisor import environment, launch_plan
from resumer.supervisor.torchrun import TORCHRUN, rendezvous_options

MOST_REQUEUES = 20
MOST_VALUES = 200


class _Interrupted(Exception):
    """A stop signal has come."""


def main(run: RunDir, run_id: str, step: int) -> None:
    def is_same_run() -> bool:
        """Return False once `--fresh` has given the path to another run."""
        return run.exists() and run.identity().id == run_id

    def still_open() -> Evaluation | None:
        evaluation = evaluations.read(run, step) if is_same_run() else None
        return evaluation if evaluation and evaluation.stage == Stage.OPEN else None

    _wait_for_turn(run, step)
    while still_open():
        try:
            values = _evaluate(load_recorded(run.job_file), run, step)
            error = None
        except (ResumerError, OSError) as problem:
            values = {}
            error = secrets.hide(str(problem), os.environ)
        if evaluation := still_open():
            failures = evaluation.failures + bool(error)
            after_failure = Stage.FAILED if failures >= MOST_TRIES else Stage.OPEN
            stage = Stage.DONE if error is None else after_failure
            evaluations.write(
                run, replace(evaluation, stage=stage, failures=failures, error=error, values=values)
            )
    if is_same_run():
        job = load_recorded(run.job_file)
        if job.mirror:  # The lead may have ended, and the result may make this checkpoint the best.
            Sender(job, run).send()


def _wait_for_turn(run: RunDir, step: int) -> None:
    """Wait until this node sees the record and, on one machine, until the earlier evaluations are done."""
    processes.wait_until(lambda: evaluations.read(run, step), files.CACHE_SECONDS, pause=0.2)
    for earlier in (other for other in evaluations.steps_of(run) if other < step):
        while evaluations.holds(run, earlier, None) and presence.alive(run, carrier_of(run, earlier).process):
            time.sleep(0.2)


def _evaluate(job: Job, run: RunDir, step: int) -> dict[str, float]:
    folder = evaluations.folder_of(run, step)
    wanted = job.after_checkpoint
    name = run.identity().name
    result = folder / "result.json"
    result.unlink(missing_ok=True)
    own = {"checkpoint": run.checkpoints / check.folder_name(step), "step": step, "result": result}
    env = clean_environment(environment.expand(*environment.of_job(job, run)))

    def fill(found: re.Match[str]) -> str:
        return (
            str(own[found[1]])
            if found[1] in own
            else placeholders.fill_argument(found[0], run.path, name, env)
        )

    args = [re.sub(r"<([\w.]+)>", fill, word) for word in secrets.reveal(wanted.args, env)]
    script = Path(str(wanted.script))
    root = code_snapshot.root_of(job)
    if job.code.snapshot and script.is_relative_to(root):
        script = run.code / script.relative_to(root)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(run.code), env.get("PYTHONPATH")]))
    python = [
        *environment.container(job.container, env, run),
        job.python or ("python3" if job.container else sys.executable),
    ]
    env |= launch_plan.interface_variables(job, on_slurm="SLURM_JOB_ID" in os.environ)
    if status := _run_all(_commands(python, [str(script), *args], wanted, env), job.workdir):
        time.sleep(1)  # Slurm may have signalled the script ahead of this process.
        raise ResumerError(f"{script.name} ended with status {status}. Its output is in {folder}/output.log.")
    found = files.read_json(result) if result.exists() else {}
    if not isinstance(found, dict):
        raise Damaged(f'{result} must hold one JSON object, such as {{"accuracy": 0.9}}.')
    numbers = {
        key: float(value)
        for key, value in found.items()
        if type(value) in (int, float) and abs(value) < 1e300
    }
    return dict([(key, value) for key, value in numbers.items() if key != "step"][:MOST_VALUES])


def _commands(
    python: list[str], target: list[str], wanted: AfterCheckpoint, env: dict[str, str]
) -> list[tuple[list[str], dict[str, str]]]:
    """Return this node's command and an `srun` for any others, with their variables.

    Without Slurm all ranks run here.
    """
    if wanted.nodes == wanted.procs_per_node == 1:
        return [([*python, *target], env)]
    nodes = wanted.nodes if "SLURM_JOB_ID" in os.environ else 1
    address = network.of_this_node(env).address if nodes > 1 else "127.0.0.1"
    with network.bound_socket(address, 0) as reserved:
        port = reserved.getsockname()[1]
    options = rendezvous_options(nodes, wanted.nodes * wanted.procs_per_node // nodes, address, port)
    torchrun = [*python, "-m", TORCHRUN, *options, *target]
    if nodes == 1:
        return [(torchrun, {network.GLOO: "lo", **env})]
    others = [
        "srun",
        f"--nodes={nodes - 1}",
        f"--ntasks={nodes - 1}",
        f"--exclude={os.environ['SLURMD_NODENAME']}",
    ]
    others += [f"--cpus-per-task={wanted.procs_per_node * wanted.cpus_per_proc}", "--kill-on-bad-exit=1"]
    numbered = ["/bin/sh", "-c", 'PET_NODE_RANK=$((SLURM_PROCID + 1)) exec "$@"', "node"]
    return [(torchrun, env), ([*others, *numbered, *torchrun], {**os.environ, **env})]


def _run_all(commands: list[tuple[list[str], dict[str, str]]], workdir: Path) -> int:
    """Run the commands, and return the first status that is not 0. On TERM, each takes its ranks along."""
    follow = functools.partial(processes.signal_on_parent_death, signal.SIGTERM)
    children = [
        subprocess.Popen(command, cwd=workdir, env=env, preexec_fn=follow) for command, env in commands
    ]
    try:
        while True:
            statuses = [child.poll() for child in children]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.1)
    finally:
        for child in children:
            child.terminate()
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
            child.kill()


def _interrupt(number: int, frame: object) -> None:
    for stop in processes.STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    raise _Interrupted


def _requeue() -> None:
    """Requeue the job if it still runs, and so was preempted or warned. `scontrol requeue` would revive any other."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id and int(os.environ.get("SLURM_RESTART_COUNT", "0")) < MOST_REQUEUES:
        with contextlib.suppress(ResumerError):
            if "JobState=RUNNING" in commands.run(["scontrol", "--all", "show", "job", job_id]):
                commands.run(["scontrol", "requeue", job_id])


if __name__ == "__main__":
    for stop in processes.STOP_SIGNALS:
        signal.signal(stop, _interrupt)
    try:
        main(RunDir(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
    except _Interrupted:
        _requeue()
