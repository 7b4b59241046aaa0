"""The work of the busiest rank as the number of ranks grows. The others are simulated: a receipt and a file."""

import statistics
import time
import types

RANKS = (64, 1024, 16384)


def measure(folder, repeats):
    return {str(ranks): _measure(folder / str(ranks), ranks, repeats) for ranks in RANKS}


def _measure(folder, ranks, repeats):
    import pickle

    import torch
    import torch.distributed as dist

    from resumer.checkpoint import check
    from resumer.checkpoint.directory_store import DirectoryStore
    from resumer.checkpoint.format import tensors
    from resumer.checkpoint.format.manifest import FileEntry, Manifest, file_name
    from resumer.checkpoint.format.trees import State
    from resumer.checkpoint.reader import Checkpoint
    from resumer.checkpoint.writer import Part
    from resumer.rundir.layout import RunDir
    from resumer.training.coordination.barrier import Barrier

    (run := RunDir(folder)).create("scale")
    (workspace := DirectoryStore(run, 1)).fence()
    (state := State()).add("model", {str(number): torch.zeros(4096) for number in range(2000)})
    marks, store = tensors.fingerprint_all(state.tensors), dist.TCPStore("127.0.0.1", 0, is_master=True)
    times = {"planning": [], "commit": [], "restart checks": []}
    for step in range(1, repeats + 1):
        began = time.perf_counter()
        part = Part(state, marks, {0: State()}, ranks)
        times["planning"].append(time.perf_counter() - began)

        draft = workspace.begin(step, step)
        for rank in range(ranks):
            entries = (
                part.write(draft, step, None, False, lambda: None)
                if rank == 0
                else [FileEntry(file_name(rank), rank, 2**20, "0" * 16)]
            )
            with (draft.path / file_name(rank)).open("ab") as file:
                file.truncate(entries[0].size)
            Barrier(types.SimpleNamespace(store=store, rank=rank, size=ranks), "written").arrive(
                step, entries
            )
        barrier, began = (
            Barrier(types.SimpleNamespace(store=store, rank=0, size=ranks), "written"),
            time.perf_counter(),
        )
        barrier.wait(step, 1, "write")
        entries = [FileEntry(**entry) for receipt in barrier.receipts(step) for entry in receipt]
        draft.commit(Manifest(1, "id", step, ranks, 0.0, entries))
        times["commit"].append(time.perf_counter() - began)

        began = time.perf_counter()
        candidate = check.candidates(run.checkpoints)[0]
        manifest = pickle.loads(pickle.dumps(candidate.manifest()))  # as its broadcast does
        check.check_bytes(candidate, [entry for entry in manifest.files if entry.rank == 0])
        Checkpoint(candidate, manifest).shared()
        times["restart checks"].append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in times.items()}
