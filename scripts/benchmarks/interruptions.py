"""What 20 preemptions and 5 kills cost an unedited job under resumer, and the same job with checkpoints of its own."""

import json
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks import recovery
from benchmarks.launch import environment

EPOCHS, TRAINING, VALIDATION = 6, 80, 20
SIGNALS = [signal.SIGUSR1] * 20 + [signal.SIGKILL] * 5
JOB = "script: interrupted_job.py\nargs: [nothing]\nport: true\nretries: 25\n"
COMMANDS = {
    "resumer": ["-m", "resumer", "submit", "job.yaml", "--local"],
    "epoch": ["interrupted_job.py", "epoch"],
    "tuned": ["interrupted_job.py", "tuned"],
}


def lost(folder, command, plan):
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("interrupted_job.py"), folder)
    (folder / "job.yaml").write_text(JOB)
    (folder / "plan.json").write_text(json.dumps(plan))
    done = subprocess.run(
        [sys.executable, *command], cwd=folder, env=environment(folder), capture_output=True, text=True
    )
    if done.returncode or len(list(folder.glob("sent-*"))) < len(SIGNALS):
        sys.exit((done.stdout + done.stderr)[-3000:])
    steps = recovery.steps(folder)
    after_look = max(index for index, step in enumerate(steps[:5]) if step.number == 0)
    return recovery.lost(steps[after_look:], saves=())


def measure(folder, scale):
    draw = random.Random(0)
    batches = draw.sample(range(8, EPOCHS * (TRAINING + VALIDATION) * scale, 8), len(SIGNALS))
    plan = [EPOCHS, TRAINING * scale, VALIDATION * scale, dict(zip(batches, SIGNALS, strict=True))]
    return {name: lost(folder / name, command, plan) for name, command in COMMANDS.items()}
