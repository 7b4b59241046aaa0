"""Save and restore the script's own objects: those that have a name, and all that the loop has changed."""

from __future__ import annotations

import json
import os

from resumer import files
from resumer.checkpoint.format import rankfile, tensors
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.trees import State
from resumer.checkpoint.interop.load import LAYOUT
from resumer.cpython import suspended
from resumer.ipc.status_page import ENV_ATTEMPT
from resumer.rundir.findings import Found
from resumer.snapshot import output_names, scopes, setup
from resumer.snapshot.baseline import name_of_slot
from resumer.snapshot.graph import name_of
from resumer.training.base.component import Capture, SavedState
from resumer.training.components.object_capture import GENERATORS, capture_objects
from resumer.training.components.object_restore import ObjectRestore
from resumer.training.components.rehearsal import rehearse_restore
from resumer.training.coordination.group import Group
from resumer.training.data import taken
from resumer.training.data.progress import Data
from resumer.training.legacy import unrecorded
from resumer.training.legacy.named_objects import NamedObjectRestore
from resumer.training.records.reporter import Reporter
from resumer.training.state.changes import Changes, guarded_walk
from resumer.training.state.named_restore import NamedRestore
from resumer.training.state.parallelism import Parallelism
from resumer.training.state.waypoints import Moment, Point, Waypoints

MAX_COPIED_BYTES = 128 * 1024**2


class ScriptObjects:
    """The `Component` that keeps the script's objects, and reports what it cannot store or restore."""

    def __init__(
        self, changes: Changes, data: Data, group: Group, reporter: Reporter, parallelism: Parallelism
    ) -> None:
        self._parallelism = parallelism
        self._changes = changes
        self._tracked = changes.tracked
        self._data = data
        self.waypoints = Waypoints(changes, reporter, data.inputs)
        self._group = group
        self._reporter = reporter
        self._restoring: NamedRestore | None = None
        self._has_named_bulkiest = False
        self._changed_by_fetch: set[str] = set()

    def note_setup(self) -> None:
        """Record the objects as the script has set them up. What changes from here on is state."""
        with guarded_walk(self._reporter):
            self.waypoints.forget(Moment(0, Point.START))
            self._changes.enter()

    # Saving

    def collect(self, capture: Capture) -> None:
        source = capture.source
        state = self._capture_objects(at_end=source is None, hash_all=not capture.is_routine)
        if source and source.loader is not None:
            self._guard_against_fetch(state, capture)
        if source:
            self.waypoints.add_to(state)
        state.trees |= capture.common.trees
        state.tensors |= capture.common.tensors
        capture.common = state
        if capture.is_routine:
            baseline = self._changes.baseline
            capture.changed_late = lambda: bool(baseline.check(baseline.late))
        capture.common.add(LAYOUT, {**self._tracked.layout(), "stage": self._parallelism.stage})

    def _capture_objects(self, *, at_end: bool, hash_all: bool) -> State:
        """Return the named objects and all changes, or only the named objects if the walk fails."""
        with guarded_walk(self._reporter):
            captured = capture_objects(self._changes, at_end=at_end, hash_all=hash_all)
            self._changes.setup.add_to(captured.state, captured.changed_slots)
            if captured.bulkiest and not self._has_named_bulkiest:
                self._has_named_bulkiest = True
                name, size = captured.bulkiest
                self._reporter.tell(
                    f"{name} makes up most of each checkpoint: {size / 1e6:.0f} MB. If it is a cache, which changes "
                    f"no result, add this line to the job file: ignore: [{json.dumps(name)}]"
                )
            for name, text in captured.problems.items():
                self._report_unseen(f"{name} {text}", name)
            for problem in taken.problems():
                self._reporter.found(Found.UNSEEN, problem)
            return captured.state
        return self._tracked.capture(self._changes.named().values())

    def _guard_against_fetch(self, state: State, capture: Capture) -> None:
        """Protect the captured tensors from the fetch of the next batch, which comes before the save.

        A dataset may count its samples in a tensor. Small tensors are copied. A large one is hashed, and copied in
        later captures if a fetch has changed it.
        """
        room = MAX_COPIED_BYTES
        uncopied = {}
        for name, tensor in state.tensors.items():
            if name in state.optimizer_owned:
                continue
            if tensor.nbytes <= room or name.partition("#")[0] in self._changed_by_fetch:
                state.tensors[name] = tensor.clone()
                room -= tensor.nbytes
            else:
                uncopied[name] = tensor
        before = tensors.fingerprint_all(uncopied)

        is_spoiled_by_data = capture.is_spoiled

        def is_spoiled() -> bool:
            changed = {name for name, now in tensors.fingerprint_all(uncopied).items() if now != before[name]}
            self._changed_by_fetch |= {name.partition("#")[0] for name in changed}
            return bool(changed) or is_spoiled_by_data()

        capture.is_spoiled = is_spoiled

    def rehearse(self, *, with_restore: bool) -> None:
        """Report now what a save could not store, and what a restore could not build from it."""
        state = self._capture_objects(at_end=False, hash_all=True)
        if with_restore and OBJECTS in state.trees:
            with guarded_walk(self._reporter):
                for name, why in rehearse_restore(state, self._changes).items():
                    self._report_unseen(f"{name} could not be restored: {why}.", name)

    def _report_unseen(self, text: str, name: str) -> None:
        advice = f"call run.ignore({name!r})"
        if ENV_ATTEMPT in os.environ:
            advice = f"add `ignore: {json.dumps([name], ensure_ascii=False)}` to the job file"
        self._reporter.found(Found.UNSEEN, f"{text} If training does not depend on it, {advice}.", name)

    # Restoring

    def reset_setup(self, saved: SavedState) -> None:
        """Give the set-up the names of the run's outputs, or else undo what loading one of them has done to it."""
        if saved.setup_may_differ:
            return
        outputs = files.outputs()
        with self._changes.at_boundary(at_end=True) as boundary:
            if outputs is None:  # An earlier release began the run, or it has come from a mirror.
                names = setup.put_back_numbers(boundary, saved.get(setup.NUMBERS) or ())
            else:
                names = output_names.put_back_texts(boundary.graph, saved.get(setup.TEXTS) or (), outputs)
        if names:
            self._reporter.tell(f"{', '.join(names)}: set back to what the run began with")
            self.note_setup()

    def rewind(self, saved: SavedState, moment: Moment | None) -> NamedRestore:
        """Set the objects back to a moment ahead of the save, or with None to the save. Collective."""
        if self._restoring is None:
            kind = ObjectRestore if saved.has(OBJECTS) else NamedObjectRestore
            self._restoring = kind(saved, self._changes, self._reporter)
        saved.live, saved.fingerprints = self._restoring.apply(moment)
        return self._restoring

    def restore(self, saved: SavedState) -> None:
        for path in suspended.bring_to(saved.get(GENERATORS) or (), self._changes.generators()):
            name = name_of(path).lstrip("+")
            self._reporter.found(
                Found.UNRESTORED, f"the generator {name} did not come to where it had been.", name
            )
        restored = self.rewind(saved, None)
        self._restoring = None
        self._data.keep_iterators()
        unrecorded.restore_switches(saved)
        self._group.together(restored.require_same_names)
        if not saved.has(OBJECTS) and not saved.is_import:
            step = saved.manifest.step
            text = f"the checkpoint of step {step} holds only the objects that the script tracked."
            self._reporter.found(Found.UNCHECKED, text)
        elif saved.manifest.elastic and not saved.has_same_processes:
            self._compare_processes(saved)
        elif not saved.setup_may_differ:
            self._compare_setup(saved, restored.overwritten)

    def _compare_setup(self, saved: SavedState, overwritten: setup.Slots) -> None:
        """Report the variables that this set-up has built otherwise than before, and that no restore has set."""
        for name in self._changes.setup.differences(saved.get, overwritten):
            if not scopes.covers(self._tracked.variables.names, name):
                self._reporter.found(
                    Found.UNRESTORED,
                    f"{name} is set up otherwise than before step {saved.manifest.step}. "
                    "Make it the same in every attempt, for example with a seed.",
                    name,
                )

    def _compare_processes(self, saved: SavedState) -> None:
        """Report what differed between the processes of the checkpoint, now that their number has changed."""
        on_first = _entry_digests(saved, 0)
        differing = set()
        for rank in rankfile.hosted(self._group.rank, self._group.size, saved.manifest.world_size):
            differing |= {name for name, _ in _entry_digests(saved, rank) ^ on_first}
        for name in sorted(differing):
            self._reporter.found(
                Found.UNRESTORED,
                f"{name} differed between the processes at step {saved.manifest.step}, and their number has "
                "changed. Use run.track_per_rank.",
                name,
            )


def _entry_digests(saved: SavedState, rank: int) -> set[tuple[str, int]]:
    """Return the name and the digest of each entry in one logical rank's table of objects."""
    with saved.loader.reading():
        table = saved.loader.checkpoint.own(rank).trees.get(OBJECTS, {"entries": []})
    return {(name_of_slot(entry["path"], entry["slot"]), entry["digest"]) for entry in table["entries"]}
