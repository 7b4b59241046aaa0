"""With `port: true`, a preempted script on two ranks ends with the numbers that it gives under plain Python.

The scripts are those of the stored runs. From three ranks on, DDP's fixed buckets would round otherwise.
"""

import contextlib
import socket

import pytest

from tests.support.marks import long_but
from tests.support.project import ROOT, Project

KINDS = ["workers", "own-checkpoint", "lightning", "transformers", "fsdp2", "functions"]

PREEMPTING = """
import io, signal
def hold():
    mark = f"../preempted-{os.environ['RANK']}"
    if "RESUMER_ATTEMPT" in os.environ and not os.path.exists(mark):
        io.FileIO(mark, "w").close()  # Unlike `open`, this is not taken back.
        signal.raise_signal(signal.SIGUSR1)
"""


def copy_for_two_ranks(kind, folder):
    stored = ROOT / f"tests/format-3-{kind}"
    script = (stored / "train.py").read_text()
    (folder / "train.py").write_text(
        script.replace("devices=3", "devices=2").replace('"cpu", (3,)', '"cpu", (2,)')
    )
    (folder / "common.py").write_text((stored / "common.py").read_text() + PREEMPTING)


def run_plainly(project):
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        shared = (
            f"MASTER_ADDR=127.0.0.1 MASTER_PORT={holder.getsockname()[1]} GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 "
            "WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 GROUP_RANK=0 TORCHELASTIC_RUN_ID=plain"
        ).split()
        processes = [
            project.popen("env", *shared, f"RANK={rank}", f"LOCAL_RANK={rank}", project.python, "train.py")
            for rank in range(2)
        ]
        for process in processes:
            _, errors = process.communicate()
            assert process.returncode == 0, errors


def results(folder):
    return [(folder / f"result-{rank}").read_text() for rank in range(2)]


@pytest.mark.parametrize("kind", long_but(KINDS, "functions"))
def test_a_preempted_run_equals_the_script_without_resumer(project, tmp_path, kind):
    plain = Project(tmp_path / "plain")
    copy_for_two_ranks(kind, plain.folder)
    with contextlib.closing(plain):
        run_plainly(plain)

    copy_for_two_ranks(kind, project.folder)
    project.job(script="train.py", port=True, procs_per_node=2, retries=0).submit()
    look = [] if kind in ("lightning", "transformers") else ["looked"]
    assert (project.reasons(), project.status()["exact"]) == ([*look, "preempted", "completed"], True)
    assert results(project.folder) == results(plain.folder)
