"""Make another tool's state into step 0 of a run."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.format.manifest import FORMAT, Manifest
from resumer.checkpoint.stores.directory import DirectoryStore
from resumer.checkpoint.writer import Part
from resumer.errors import InputError
from resumer.rundir.layout import RunDir
from resumer.rundir.records import Saved


def adopt(run: RunDir, objects: Mapping[str, Any], ranks: int, logical: bool, nodes: int) -> list[str]:
    """Returns why some objects were left out."""
    state, notes = State(), []
    for name, value in objects.items():
        try:
            State().add(name, value)
        except InputError as error:
            notes.append(f"{str(error).splitlines()[0]} {name} was left out.")
        else:
            state.add(name, value)
    part = Part(
        state, tensors.fingerprint_all(state.tensors), {rank: State() for rank in range(ranks)}, ranks
    )
    workspace = DirectoryStore(run, 0)
    workspace.fence()
    entries = part.write(draft := workspace.begin(0, 0), 0, None, False, lambda: None)
    started_with = {"imported": True, "logical_ranks": ranks if logical else None}
    manifest = Manifest(
        FORMAT, run.identity().id, 0, ranks, time.time(), entries, 0, nodes, ranks, started_with
    )
    draft.commit(manifest)
    workspace.leave()
    run.write_saved(Saved(0, manifest.created, 0, 0.0, manifest.size))
    return notes
