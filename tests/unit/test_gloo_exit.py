"""The wait for gloo's threads at exit."""

import hashlib
import threading
from pathlib import Path

import torch
import torch.distributed as dist

from resumer.training.coordination import gloo

NAME = "pt_gloo_runloop"


def test_it_waits_for_a_busy_thread(monkeypatch):
    monkeypatch.setattr(gloo, "PATIENCE_SECONDS", 600)
    named, done = threading.Event(), []

    def work():
        Path("/proc/thread-self/comm").write_text(NAME)
        named.set()
        done.append(hashlib.pbkdf2_hmac("sha256", b"", b"", 300_000))  # It lets go of the GIL.

    threading.Thread(target=work).start()
    named.wait()
    gloo.wait_until_idle()
    assert done


def test_torch_gives_its_threads_that_name(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    group.allreduce([torch.ones(1)]).wait()
    assert NAME in {each.read_text().strip() for each in Path("/proc/self/task").glob("*/comm")}
