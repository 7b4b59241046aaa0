"""`resumer sbatch`, with scripts of every common shape, on the newest Slurm and a shared file system."""

import os
import time

import pytest

from resumer.rundir.layout import RunDir
from tests.support import own_scripts
from tests.support.marks import long_but
from tests.support.slurm import preempt, queue

HEADER = """\
#SBATCH --job-name="my training"   # a comment
#SBATCH -N 3
#SBATCH --ntasks-per-node=1 --cpus-per-task 2
#SBATCH --output=job.out
#SBATCH --error=job.err

export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_PORT=$((20000 + RANDOM % 9999))
"""
TORCHRUN = "--nnodes 3 --rdzv-backend c10d --rdzv-id $RANDOM --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT"
STATIC = "--nnodes 3 --master-addr $MASTER_ADDR --master-port $MASTER_PORT"
SHAPES = {
    "a task per GPU": "srun --ntasks 3 python -u train.py --url tcp://$MASTER_ADDR:$MASTER_PORT",
    "torchrun": f"srun torchrun {TORCHRUN} train.py",
    "torchrun with no srun": "torchrun --standalone --nproc-per-node 3 train.py",
    "accelerate": """srun bash -c "accelerate launch --multi_gpu --num_machines 3 --num_processes 3 \\
        --machine_rank \\$SLURM_NODEID --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT train.py" """,
    "a console script": f"srun ./start {STATIC} train.py",
    "a background srun per node": f"""
        number=0
        for node in $(scontrol show hostnames); do
          srun -N1 -n1 -w $node torchrun {STATIC} --node-rank $number train.py &
          number=$((number + 1))
        done
        wait""",
    "several lines": """
        srun -l hostname
        python train.py --prepare
        srun --cpu-bind none python train.py --seed 0
        srun -n 1 -N 1 python train.py --prepare""",
    "bash -c and tee": "srun bash -c 'cd . && python train.py; echo once >>task-$SLURM_PROCID' 2>&1 | tee both.log",
    "its own PYTHONPATH": "export PYTHONPATH=$PWD\nsrun --export=ALL python -m train",
}
START = """\
#!/usr/bin/env python
import os, subprocess, sys
sys.exit(subprocess.call(["torchrun", "--node-rank", os.environ["SLURM_NODEID"], *sys.argv[1:]]))
"""


def sbatch(project, *words, **how):
    return project.resumer("sbatch", *words, **how)


def ended(project, run="train"):
    project.wait_for(lambda: not queue(project), "the queue to empty")
    return project.status(run)


def fresh(project, name):
    """Read a file that nodes have written, past the login host's cache of a look for it."""
    return project.wait_for(
        lambda: name in os.listdir(project.folder) and (project.folder / name).read_text(), name
    )


def preempt_in_step(project, count, nodes=3, stay_seconds=0):
    own_scripts.holding(project, count)
    preempt(project, f"--nodes={nodes}")
    project.wait_for(lambda: project.run.last_record().scheduler_word, "the signal")
    time.sleep(stay_seconds)
    own_scripts.release(project)


@pytest.mark.parametrize("shape", long_but(SHAPES, "bash -c and tee"))
def test_a_script_is_preempted_and_ends_as_an_undisturbed_one(current_lab, shape):
    project = own_scripts.write(current_lab, f"{HEADER}{SHAPES[shape]}\necho once >>after\n")
    (project.folder / "start").write_text(START)
    (project.folder / "start").chmod(0o755)
    printed = sbatch(project, "train.sh").stdout
    assert printed == f"Submitted batch job {project.run.submission().job_id}\n"
    preempt_in_step(project, 3)
    status = ended(project)
    reasons = [attempt["reason"] for attempt in status["attempts"]]
    assert (reasons, status["exact"]) == (["looked", "preempted", "completed"], True), project.story()
    assert (status["attempts"][1]["end_step"], status["warnings"]) == (6, [])
    assert fresh(project, "after") == "once\n"
    assert own_scripts.outputs(project.folder / "out") == own_scripts.reference(3)
    assert (
        "step 2 3" in fresh(project, "job.out") and "step 2 3" in project.resumer("logs", "train.sh").stdout
    )
    if ">>task-" in SHAPES[shape]:  # A file each: nodes that create or append to one file can lose a line.
        assert [fresh(project, f"task-{number}") for number in range(3)] == ["once\n"] * 3
        project.wait_for(lambda: "step 0 0" in fresh(project, "both.log"), "the earlier attempt's lines")


@pytest.mark.long
def test_the_ranks_under_torchrun_get_a_grace_time_of_over_30_seconds(current_lab):
    project = own_scripts.write(current_lab, "srun torchrun --standalone train.py\n")
    scontrol = [*project.prefix[:-1], "root", "scontrol", "update", "PartitionName=low"]
    os.spawnvp(os.P_WAIT, scontrol[0], [*scontrol, "GraceTime=60"])
    try:
        sbatch(project, "train.sh")
        preempt_in_step(project, 1, stay_seconds=35)
        status = ended(project)
    finally:
        os.spawnvp(os.P_WAIT, scontrol[0], [*scontrol, "GraceTime=20"])
    assert [attempt["start_step"] for attempt in status["attempts"]] == [None, 0, 6]
    assert own_scripts.outputs(project.folder / "out") == own_scripts.reference(1)


@pytest.mark.long
def test_each_task_of_an_array_is_a_run(current_lab):
    text = "#SBATCH --array=0,7\nsrun python train.py --out out-$SLURM_ARRAY_TASK_ID --seed $SLURM_ARRAY_TASK_ID\n"
    project = own_scripts.write(current_lab, text)
    job_id = sbatch(project, "--parsable", "train.sh").stdout.strip()
    runs = [RunDir(project.run.path / index) for index in "07"]
    assert [run.submission().job_id for run in runs] == [f"{job_id}_0", f"{job_id}_7"]
    project.wait_for(lambda: all(len(run.attempt_numbers()) == 2 for run in runs), "both looks")
    project.wait_for(lambda: all(run.attempt(2).progress() for run in runs), "both to train")
    project.run = runs[0]
    preempt_in_step(project, 1)
    statuses = ended(project)
    assert [(status["exact"], len(status["attempts"])) for status in statuses] == [(True, 3)] * 2
    results = [own_scripts.outputs(project.folder / f"out-{index}") for index in "07"]
    assert results[0] == own_scripts.reference(1) != results[1]


@pytest.mark.long
def test_a_second_submit_goes_on_with_the_first_arguments_and_the_first_code(current_lab):
    text = """
        export MY_API_KEY="s3cr3t-value-9"
        out=out-$SLURM_JOB_ID
        mkdir -p $out
        python train.py --out $out $([ -e out-*/log ] && echo --seed 5)
        cp $out/weights result && echo "$1 $MY_API_KEY" >after
    """
    project = own_scripts.write(current_lab, text)
    words = ["--export=NONE,PATH", "-t", "5", "train.sh", "it's <one> word"]
    first = sbatch(project, "--parsable", *words).stdout.strip()
    project.run = RunDir(next((project.folder / "runs").glob("train-*")))
    own_scripts.holding(project, 1)
    again = sbatch(project, "--parsable", *words)
    assert again.stdout.strip() == first and "is already running" in again.stderr
    pausing = project.popen(project.python, "-m", "resumer", "pause", "train.sh")
    project.wait_for(lambda: project.run.last_record().scheduler_word, "the request")
    own_scripts.release(project)
    assert pausing.wait() == 0
    (project.folder / "train.py").write_text("raise SystemExit('the edited code')")
    second = sbatch(project, "--wait", *words)
    assert "goes on from step 6" in second.stderr and "train.py changed" in second.stderr
    assert fresh(project, "result") == own_scripts.reference(1)["weights"]
    assert fresh(project, "after") == "it's <one> word s3cr3t-value-9\n"
    assert project.status("train.sh")["exact"] is True
    recorded = (path for path in project.run.path.rglob("*") if path.is_file() and "code" not in path.parts)
    assert not any(b"s3cr3t" in path.read_bytes() for path in recorded)


@pytest.mark.long
@pytest.mark.parametrize(("options", "attempts"), [([], 1), (["--requeue"], 2)])
def test_a_script_to_which_nothing_attaches_is_requeued_only_if_asked(current_lab, options, attempts):
    project = own_scripts.write(current_lab, "srun env -u RESUMER_ATTACH python train.py\n")
    project.env["TEST_ATTACH_SECONDS"] = "1"
    sbatch(project, "-o", "job.out", *options, "train.sh")
    own_scripts.holding(project, 1)
    project.wait_for(lambda: project.run.last_record().warning, "the warning")
    preempt(project)
    project.wait_for(lambda: project.run.attempt(1).record().ended, "the stop")
    own_scripts.release(project)
    status = ended(project)
    assert (len(status["attempts"]), status["exact"]) == (attempts, None)
    assert status["state"] == "completed" if options else "would begin from zero" in status["error"]
    assert "nothing is saved" in fresh(project, "job.out")


BAD_INPUT = {
    "has Windows line breaks": (b"#!/bin/bash\r\npython train.py\r\n", []),
    "no byte order mark": (b"\xef\xbb\xbf#!/bin/bash\npython train.py\n", []),
    "nvalid partition": (b"#!/bin/bash\n#SBATCH -p nowhere\npython train.py # caf\xe9\n", []),
    "expected indexes": (b"#!/bin/bash\npython train.py\n", ["-a", "5-1"]),
    "own options set that": (b"#!/bin/bash\npython train.py\n", ["--set", "nodes=2"]),
    "unknown key": (b"#!/bin/bash\npython train.py\n", ["--set=retry=2"]),
}


@pytest.mark.long
def test_bad_input_is_named_and_leaves_nothing(current_lab):
    for message, (text, options) in BAD_INPUT.items():
        (current_lab.folder / "train.sh").write_bytes(text)
        assert message in sbatch(current_lab, *options, "train.sh", status=2).stderr
        assert os.listdir(current_lab.folder) == ["train.sh"] and not queue(current_lab)
