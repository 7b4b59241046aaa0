"""The time to the next step: after a kill, for a script that imports Lightning first, and for a compiled model."""

import subprocess
import sys

from benchmarks.launch import environment

SCRIPT = """\
{first}
import os, signal, tempfile, time
import torch
import resumer

os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=".")  # a new node
run = resumer.start(0)
model = torch.nn.TransformerEncoderLayer(64, 4, 128).to(run.device)
optimizer = torch.optim.AdamW(model.parameters())
forward = {forward}
print("loop", time.time(), file=open("times", "a"))
for step in run.steps(4):
    optimizer.zero_grad()
    forward(torch.randn(16, 4, 64, device=run.device)).square().mean().backward()
    optimizer.step()
    print("step", time.time(), file=open("times", "a"))
    run.save(wait=True)
    if step == 2 and not run.resumed:
        print("kill", time.time(), file=open("times", "a"), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
"""


def to_first_steps(folder, device, since, *, restart="warm", first="", forward="model"):
    """For each `since` mark, the seconds to the next step."""
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT.format(first=first, forward=forward))
    gpus = "gpus_per_node: 1" if device == "cuda" else ""
    (folder / "job.yaml").write_text(f"script: train.py\nrestart: {restart}\nignore: [./times]\n{gpus}")
    command = [sys.executable, "-m", "resumer", "submit", "job.yaml", "--local"]
    done = subprocess.run(
        command, cwd=folder, env=environment(folder, device), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    marks = [
        (what, float(when)) for what, when in map(str.split, (folder / "times").read_text().splitlines())
    ]
    starts = [when for what, when in marks if what == since]
    return [min(when for what, when in marks if what == "step" and when > start) - start for start in starts]


def measure(folder, device):
    figures = {}
    for how in ("warm", "cold"):
        (figures[how],) = to_first_steps(folder / how, device, "kill", restart=how, first="import lightning")
    compiled = to_first_steps(folder / "compiled", device, "loop", forward="torch.compile(model)")
    figures["first compile"], figures["second compile"] = compiled
    return figures
