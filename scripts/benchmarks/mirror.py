"""An upload and a pull, beside obstore's own parallel transfer of the same bytes, each in a new process."""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from resumer.job.spec import Job
from resumer.mirror import contents, pull
from resumer.mirror.bucket import Bucket
from resumer.mirror.sender import Sender
from resumer.rundir.layout import RunDir

RANKS = 8
URL = "s3://bucket/bench"


def make(folder, size):
    import torch

    from resumer.checkpoint.directory_store import DirectoryStore
    from resumer.checkpoint.format.manifest import FORMAT, Manifest
    from resumer.checkpoint.format.trees import State
    from resumer.checkpoint.writer import Part

    run = RunDir(folder / "run")
    identity = run.create("run")
    store = DirectoryStore(run, 1)
    store.fence()
    draft = store.begin(1, 1)
    entries = []
    for rank in range(RANKS):
        state = State()
        state.add("values", torch.empty(int(size) // RANKS // 8, dtype=torch.int64).random_())
        entries += Part(State(), {}, {rank: state}, RANKS).write(draft, 1, None, False, lambda: None)
    draft.commit(Manifest(FORMAT, identity.id, 1, RANKS, 0.0, entries))


def rank_files(folder):
    return sorted(folder.glob("run/checkpoints/step-*/rank-*"))


def our_upload(folder):
    (folder / "run/mirror.json").unlink(missing_ok=True)
    assert Sender(Job(mirror=URL), RunDir(folder / "run")).send()


def our_pull(folder):
    bucket = Bucket(URL)
    pull.download(bucket, pull.choose(bucket, None).commit, RunDir(folder / "pulled"))


def peer_upload(folder):
    store = Bucket(URL)._store
    for path in rank_files(folder):
        store.put(path.name, path, chunk_size=contents.CHUNK_BYTES, max_concurrency=contents.THREADS)


def peer_pull(folder):
    """Ranges on as many threads as resumer has, into files that are synced."""
    store = Bucket(URL)._store
    (folder / "pulled").mkdir()
    with ThreadPoolExecutor(contents.THREADS) as pool:
        for path in rank_files(folder):
            with (folder / "pulled" / path.name).open("wb") as file:

                def fetch(start, path=path, file=file):
                    os.pwrite(
                        file.fileno(),
                        store.get_range(path.name, start=start, length=contents.CHUNK_BYTES),
                        start,
                    )

                list(pool.map(fetch, range(0, path.stat().st_size, contents.CHUNK_BYTES)))
                os.fsync(file.fileno())


def in_process(folder, env, *arguments):
    os.sync()
    return json.loads(subprocess.check_output([sys.executable, __file__, folder, *arguments], env=env))


def measure(folder, sizes, repeats):
    from tests.support import s3

    figures = {}
    for size in sizes:
        in_process(folder, os.environ, "make", str(size))
        found = defaultdict(list)
        for who in ["our", "peer"] * repeats:
            server = s3.Server(folder / "s3")
            try:
                for what in ("upload", "pull"):
                    seconds, peak = in_process(folder, os.environ | server.env, f"{who}_{what}")
                    found[f"{what}: {who}"].append(seconds)
                    found[f"memory of {what}: {who}"].append(peak)
            finally:
                server.stop()
            for name in ("s3", "pulled"):
                shutil.rmtree(folder / name)
        shutil.rmtree(folder / "run")
        figures[size] = {name: statistics.median(each) for name, each in found.items()}
    return figures


if __name__ == "__main__":
    began = time.perf_counter()
    globals()[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
    print(
        json.dumps([time.perf_counter() - began, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss])
    )
