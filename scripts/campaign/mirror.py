"""Kill a mirror's sender, and cut its S3 server off, during uploads and pruning."""

import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter

import torch

from resumer.checkpoint import check
from resumer.checkpoint.directory_store import DirectoryStore
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.retention import Pruner
from resumer.checkpoint.writer import Part
from resumer.job.spec import Checkpointing, Job
from resumer.mirror import contents, store
from resumer.mirror.bucket import Bucket
from resumer.mirror.sender import Sender
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Settings
from tests.support import s3

URL = "s3://bucket/campaign"
JOB = Job(mirror=URL, checkpoint=Checkpointing(keep=2))
FAULTS = {"kill of the sender": 12, "freeze of the server": 2, "kill of the server": 1}

contents.CHUNK_BYTES = 128 * 1024  # So that a small checkpoint takes many requests.


def in_child(work, *arguments):
    """obstore's threads do not survive a fork, so this process never uses it."""
    child = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    child.start()
    return child


def save(directory, step):
    own = {rank: State() for rank in range(3)}
    for state in own.values():
        state.add("values", torch.randn(100_000))
    draft = directory.begin(step, step)
    entries = Part(State(), {}, own, 3).write(draft, step, None, False, lambda: None)
    draft.commit(Manifest(FORMAT, directory.run.identity().id, step, 3, time.time(), entries, keep=2))
    Pruner(directory, Settings(keep=1)).prune(step)


def send(run):
    sys.exit(not Sender(JOB, run).send())


def check_mirror(newest):
    """Every checkpoint that it lists is whole. With `newest`, it has that step and nothing that it should not."""
    bucket = Bucket(URL)
    found = store.listed(bucket)
    used = {name for folder in found for names in folder.commit.files.values() for name in names}
    there = set(bucket.names("chunks"))
    assert found and used <= there
    for folder in found:
        check.check_bytes(folder, folder.manifest().files)
        folder.close()
    assert newest is None or (found[0].step, len(contents.places(bucket)), there) == (newest, 2, used)


def require(what, work, *arguments):
    child = in_child(work, *arguments)
    child.join()
    if child.exitcode:
        sys.exit(f"FAILED: {what}.")


def inject(kind, sender, server):
    if kind == "kill of the sender":
        sender.kill()
    elif kind == "freeze of the server":
        server.process.send_signal(signal.SIGSTOP)
        sender.kill()  # Its requests are then answered after its death.
        sender.join()
        server.process.send_signal(signal.SIGCONT)
    else:
        server.stop()
        sender.join()
        server.start()
    sender.join()


def campaign(folder, chance, faults):
    torch.set_num_threads(1)
    server = s3.Server(folder / "s3")
    os.environ.update(server.env)
    run = RunDir(folder / "runs/run")
    run.create("run")
    directory = DirectoryStore(run, 1)
    directory.fence()
    counts = Counter()
    seconds = 0.0
    try:
        for step in itertools.count(1):
            save(directory, step)
            began = time.monotonic()
            if step < 3 or step % 10 == 0 or counts.total() == faults:
                require("an undisturbed upload failed", send, run)
                seconds = time.monotonic() - began
                require("the mirror has too much or too little", check_mirror, step if step > 1 else None)
                if counts.total() == faults:
                    break
                continue
            sender = in_child(send, run)
            sender.join(chance.uniform(0, seconds))
            if sender.is_alive():
                (kind,) = chance.choices(list(FAULTS), list(FAULTS.values()))
                inject(kind, sender, server)
                counts[kind] += 1
                print(f"{counts.total():4} {kind}", flush=True)
            require("the mirror has a torn checkpoint", check_mirror, None)
    finally:
        server.stop()
    if any(path.is_file() for path in (server.folder / ".minio.sys/multipart").rglob("*")):
        sys.exit("FAILED: parts of an upload are left.")
    print(
        f"\n{faults} faults during uploads and pruning: no checkpoint was torn, and no chunk or part was left."
    )
    return counts
