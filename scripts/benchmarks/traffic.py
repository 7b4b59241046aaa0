"""What the ranks exchange for a start, a save and a restore: `traffic.py FOLDER RANKS` prints the counts as JSON.

Each rank is a thread with a real gloo group over loopback. It makes the collective calls of the product, on the
smallest state that needs all of them: a replicated tensor, and a shard that two ranks have.
"""

import concurrent.futures
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.manifest import FileEntry, Manifest, file_name
from resumer.checkpoint.format.trees import State
from resumer.ipc import network
from resumer.patches import bound_store
from resumer.training.base import replicas
from resumer.training.checks import platform
from resumer.training.coordination.barrier import Barrier
from resumer.training.coordination.group import Group

SIZE = int(sys.argv[2])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # As each rank sets it. Threads would take it from each other.
network.allow_many_sockets()
# With more ranks than cores, gloo's thread would wake, take the core from a lock's holder, and spin on that lock.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
COUNTS = {"bytes": [], "calls": []}


class Counting:
    """Counts the calls to a store or a gloo group, and the bytes that a rank gets from the second."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        def call(*args):
            if name not in ("rank", "size"):
                COUNTS["calls"].append(1)
            if name in ("recv", "broadcast", "allgather", "set"):
                COUNTS["bytes"].append(size_of(args[1 if name == "set" else 0]))
            return getattr(self.inner, name)(*args)

        return call


def size_of(value):
    if isinstance(value, list):
        return sum(map(size_of, value))
    return value.nbytes if isinstance(value, torch.Tensor) else len(value)


class Rank(Group):
    def __init__(self, store, rank):
        self.connect(store, rank, SIZE, 600.0)
        self.store = Counting(self.store)
        self.device = torch.device("cpu")

    def subgroup(self, name, ranks):
        return Counting(super().subgroup(name, ranks))


def start(group):
    group.on_first(lambda: {"seed": 0, "args": ["--lr", "0.1"]})
    platform.measure(group, with_all_reduce=False)


def save(group):
    state = State()
    state.add("model", {"whole": torch.zeros(16)})
    state.add("shards", {"own": torch.full([2**15], float(group.rank // 2))})
    fingerprints = tensors.fingerprint_all(state.tensors)
    _, own = replicas.separate(state, fingerprints, group)
    assert len(replicas.writers_of(own, fingerprints, group)) == group.rank % 2
    barrier = Barrier(group, "written")
    barrier.arrive(1, [entry_of(group.rank)])
    group.maximum([0])
    group.on_first(lambda: len(barrier.receipts(1)))


def restore(group):
    entries = [entry_of(rank) for rank in range(SIZE)] if group.rank == 0 else []
    group.on_first(lambda: Manifest(4, "id", 1, SIZE, 0.0, entries))
    group.gather_any(None)


def entry_of(rank):
    return FileEntry(file_name(rank), rank, 2**20, "0" * 16)


def sockets():
    return sum("socket" in os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists())


def main():
    """Two processes share the ranks, since one may not have that many files open."""
    reserved = network.bound_socket("127.0.0.1", 0)
    address = reserved.getsockname()
    half = int(os.fork() == 0)
    store = dist.TCPStore(*address) if half else bound_store.serve(*address)
    figures = {}
    with concurrent.futures.ThreadPoolExecutor(SIZE) as pool:
        groups = list(pool.map(lambda rank: Rank(dist.TCPStore(*address), rank), range(half, SIZE, 2)))
        store.set(f"made {half}", "")
        store.wait([f"made {1 - half}"])
        for work in (start, save, restore):
            list(pool.map(work, groups))
            for name, counts in COUNTS.items():
                figures[f"{work.__name__}: {name}"] = sum(counts)
                counts.clear()
    figures = {"sockets": sockets(), **figures}
    store.set(f"figures {half}", json.dumps(figures))
    others = json.loads(store.get(f"figures {1 - half}"))
    if not half:
        os.wait()
        print(
            json.dumps({name: (count + others[name]) / SIZE for name, count in figures.items()}), flush=True
        )
    os._exit(0)  # Taking a thousand groups apart is slow.


main()
