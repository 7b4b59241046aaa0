"""Start a benchmark's ranks, and take rank 0's figures."""

import json
import os
import subprocess
import sys
from pathlib import Path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def environment(folder, device="cpu"):
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "XDG_STATE_HOME": str(folder)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})


def torchrun(module, ranks, device, folder, *args):
    command = [*TORCHRUN, f"--nproc-per-node={ranks}", str(Path(__file__).with_name(f"{module}.py")), folder]
    done = subprocess.run(
        [*command, *map(str, args)], env=environment(folder, device), capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    figures = json.loads(Path(folder, "figures.json").read_text())
    if figures.pop("device") != device:
        sys.exit(f"torch sees no {device} device.")
    return figures


def alone(module, folder, *args):
    command = [sys.executable, str(Path(__file__).with_name(f"{module}.py")), folder, *map(str, args)]
    return json.loads(subprocess.check_output(command, env=environment(folder)))
