"""Save and restore the script's own objects: those that have a name, and all that the loop has changed."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator

from resumer.checkpoint import plan
from resumer.checkpoint.format import tensors
from resumer.checkpoint.format.columns import OBJECTS
from resumer.checkpoint.format.encode import State
from resumer.checkpoint.interop.load import LAYOUT
from resumer.cpython import garbage
from resumer.errors import InputError, Refused
from resumer.ipc.status_page import ENV_ATTEMPT
from resumer.rundir.findings import Found
from resumer.snapshot.baseline import name_of_slot
from resumer.snapshot.graph import name_of
from resumer.training.base.component import Capture
from resumer.training.base.saved import SavedState
from resumer.training.components.object_capture import GENERATORS, capture_objects
from resumer.training.components.object_restore import ObjectRestore
from resumer.training.components.rehearsal import rehearse_restore
from resumer.training.components.same_setup import SameSetup
from resumer.training.coordination.group import Group
from resumer.training.data import taken
from resumer.training.data.progress import Data
from resumer.training.legacy import unrecorded
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, generators, variables
from resumer.training.state.changes import Changes
from resumer.training.state.inner_loader import InnerLoader
from resumer.training.state.parallelism import Parallelism
from resumer.training.state.snapshots import Moment, Point, Snapshots

_WORTH_TELLING_SECONDS = 0.5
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
        self._snapshots = Snapshots(changes)
        self._setup = SameSetup(changes)
        self._group = group
        self._reporter = reporter
        self._restoring: ObjectRestore | None = None
        self._has_named_bulkiest = False
        self._changed_by_fetch: set[str] = set()

    @contextlib.contextmanager
    def _guarded_walk(self) -> Iterator[None]:
        """Turn an error of the walk into a finding, so that it never ends the run.

        The walk meets arbitrary objects, which other threads may be changing.
        """
        try:
            with garbage.paused():
                yield
        except InputError:
            raise
        except Exception as error:
            text = f"the script's variables could not be looked at ({type(error).__name__}: {error})."
            self._reporter.found(Found.UNCHECKED, text, "variables")

    def note_setup(self) -> None:
        """Record the objects as the script has set them up. What changes from here on is state."""
        with self._guarded_walk():
            self._snapshots.forget(Moment(0, Point.START))
            self._changes.enter()
            self._setup.note()

    def take_snapshot(self, moment: Moment, *, wanted: bool = True) -> None:
        """Drop the snapshots from this moment on, and take a new one if it is `wanted`."""
        self._snapshots.forget(moment)
        if wanted:
            with self._guarded_walk(), self._counted_as_waiting():
                self._snapshots.take(moment)

    def note_start(self, depth: int, loader: object, *, may_name: bool) -> bool:
        """Take the snapshot at the start of a loop, and return whether a new model or optimizer got a name.

        `loader` is given if the code ahead of the loop may have built it.
        """
        moment = Moment(depth, Point.START)
        has_named = False
        self._snapshots.forget(moment)
        with self._guarded_walk(), self._counted_as_waiting():
            state = self._snapshots.take(moment, self._data.inputs())
            has_named = may_name and self._changes.name_new(depth)
            if has_named:
                state = self._snapshots.take(moment, self._data.inputs())
            if loader is not None and not self._changes.baseline.index.node_of(loader):
                InnerLoader(loader, self._changes).add_to(state, f"{moment.table}-loader")
        return has_named

    @contextlib.contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        self._reporter.progress.blocked_seconds += seconds
        if seconds > _WORTH_TELLING_SECONDS:
            text = f"training waited {seconds:.1f} s for a look at the script's objects"
            self._reporter.tell(text, "blocked", step=self._reporter.progress.step, seconds=seconds)

    # Saving

    def collect(self, capture: Capture) -> None:
        source = capture.source
        state = self._capture_objects(at_end=source is None, hash_all=not capture.is_routine)
        if source and source.loader is not None:
            self._guard_against_fetch(state, capture)
        if source:
            self._snapshots.add_to(state)
        state.trees |= capture.common.trees
        state.tensors |= capture.common.tensors
        capture.common = state
        if capture.is_routine:
            baseline = self._changes.baseline
            capture.changed_late = lambda: bool(baseline.check(baseline.late))
        capture.common.add(LAYOUT, {**self._tracked.layout(), "stage": self._parallelism.stage})

    def _name_bulkiest(self, name: str, size: int) -> None:
        if not self._has_named_bulkiest:
            self._has_named_bulkiest = True
            self._reporter.tell(
                f"{name} makes up most of each checkpoint: {size / 1e6:.0f} MB. If it is a cache, which changes no "
                f"result, add this line to the job file: ignore: [{json.dumps(name)}]"
            )

    def _capture_objects(self, *, at_end: bool, hash_all: bool) -> State:
        """Return the named objects and all changes, or only the named objects if the walk fails."""
        with self._guarded_walk():
            captured = capture_objects(self._changes, at_end=at_end, hash_all=hash_all)
            self._setup.add_to(captured.state, captured.changed_slots)
            if captured.bulkiest:
                self._name_bulkiest(*captured.bulkiest)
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
            with self._guarded_walk():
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
        names = [] if saved.is_set_up_anew else self._setup.reset(saved)
        if names:
            self._reporter.tell(f"{', '.join(names)}: set back to what the run began with")
            self.note_setup()

    def rewind(self, saved: SavedState, moment: Moment | None) -> ObjectRestore:
        """Set the objects back to a moment ahead of the save, or with None to the save. Collective."""
        if self._restoring is None:
            self._restoring = ObjectRestore(saved, self._changes, self._reporter)
        saved.live, saved.fingerprints = self._restoring.apply(moment)
        return self._restoring

    def restore_loader(self, saved: SavedState, depth: int, loader: object) -> None:
        """Make a loader that the script has just built again the one that it had built before."""
        table = f"{Moment(depth, Point.START).table}-loader"
        tree = saved.loader.index.trees.get(table)
        if tree is None or saved.is_set_up_anew:
            return
        with self._guarded_walk(), saved.loader.reading():
            built = InnerLoader(loader, self._changes)
            if built.digest() != tree["digest"] and "values" in tree:
                decode = saved.loader.decoder(saved.loader.on_demand(), saved.live)
                built.put_back(tree, lambda part: decode(part, table))
            if InnerLoader(loader, self._changes).digest() != tree["digest"]:
                self._reporter.unrestored(
                    f"the loader of step {saved.manifest.step} was built otherwise than before, and could not be "
                    "put back. Keep it in a variable that the script reads again after the pass."
                )

    def restore(self, saved: SavedState) -> None:
        for path in generators.bring_to(saved.get(GENERATORS) or (), self._changes.generators()):
            name = name_of(path).lstrip("+")
            self._reporter.found(
                Found.UNRESTORED, f"the generator {name} did not come to where it had been.", name
            )
        restored = self.rewind(saved, None)
        self._restoring = None
        self._data.keep_iterators()
        unrecorded.restore_switches(saved)
        self._group.together(lambda: self._require_same_names(saved))
        if not saved.has(OBJECTS) and not saved.is_import:
            step = saved.manifest.step
            text = f"the checkpoint of step {step} holds only the objects that the script tracked."
            self._reporter.found(Found.UNCHECKED, text)
        elif saved.manifest.elastic and not saved.has_same_processes:
            self._compare_processes(saved)
        elif not saved.is_set_up_anew:
            for name in self._setup.differences(saved, restored.overwritten):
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
        for rank in plan.hosted(self._group.rank, self._group.size, saved.manifest.world_size):
            differing |= {name for name, _ in _entry_digests(saved, rank) ^ on_first}
        for name in sorted(differing):
            self._reporter.found(
                Found.UNRESTORED,
                f"{name} differed between the processes at step {saved.manifest.step}, and their number has "
                "changed. Use run.track_per_rank.",
                name,
            )

    def _require_same_names(self, saved: SavedState) -> None:
        """Refuse a checkpoint that holds other names than the script tracks, unless that is allowed.

        A name that resumer gave may be new: the checkpoint has that object in its table, or not at all.
        """
        then = {name for name in saved.loader.index.trees if not name.startswith(".")}
        now = set(self._changes.named())
        optional = {variables.NAME} if saved.has(OBJECTS) else set()
        unused = then - now - optional
        fresh = now - then - self._tracked.automatic - {variables.NAME}
        if not unused and not fresh and (then or not saved.is_import):
            return
        # An import brings what it can, but one that matches nothing would be a silent start from zero.
        has_model = then & self._tracked.targets(adapters.Model).keys()
        if "tracked" not in saved.allow_changes and not (saved.is_import and has_model):
            raise Refused(
                f"the checkpoint holds {', '.join(sorted(then))}, but the script tracks "
                f"{', '.join(sorted(now)) or 'nothing'}.\n"
                "Give the same names with run.track, accept it with `allow_changes: [tracked]`, or pass --fresh."
            )
        lacking = ", ".join(sorted(now - then)) or "nothing"
        left = ", ".join(sorted(unused)) or "nothing"
        self._reporter.warn(f"tracked, but not in the checkpoint: {lacking}. In it, but not tracked: {left}.")


def _entry_digests(saved: SavedState, rank: int) -> set[tuple[str, int]]:
    """Return the name and the digest of each entry in one logical rank's table of objects."""
    with saved.loader.reading():
        table = saved.loader.checkpoint.own(rank).trees.get(OBJECTS, {"entries": []})
    return {(name_of_slot(entry["path"], entry["slot"]), entry["digest"]) for entry in table["entries"]}
