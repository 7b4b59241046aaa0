"""The script's own objects: those that have a name, and all that the loop has changed."""

from __future__ import annotations

import contextlib
import json
import os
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
from resumer.snapshot import scopes
from resumer.snapshot.baseline import name_of_slot
from resumer.snapshot.switches import Switches
from resumer.training.base.component import Capture
from resumer.training.base.saved import SavedState
from resumer.training.components import rehearsal
from resumer.training.components.object_restore import Objects
from resumer.training.coordination.group import Group
from resumer.training.data.progress import Data
from resumer.training.records.reporter import Reporter
from resumer.training.state import adapters, variables
from resumer.training.state.changes import NUMBERS, PASS, SETUP, Changes
from resumer.training.state.parallelism import Parallelism

MAX_COPIED_BYTES = 128 * 1024**2
OLDER_SWITCHES = ".switches"
"""The first checkpoints of format 3 have the turned switches here, and not in the table of objects."""


class ScriptObjects:
    """Implements `Component`."""

    def __init__(
        self, changes: Changes, data: Data, group: Group, reporter: Reporter, parallelism: Parallelism
    ) -> None:
        self._parallelism = parallelism
        self._changes = changes
        self._tracked = changes.tracked
        self._data = data
        self._group = group
        self._reporter = reporter
        self._restoring: Objects | None = None
        self._changed_by_fetch: set[str] = set()
        changes.stages = data.stages

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """The walk meets arbitrary objects, which other threads may be changing. It must never end the run."""
        try:
            with garbage.paused():
                yield
        except InputError:
            raise
        except Exception as error:
            text = f"the script's variables could not be looked at ({type(error).__name__}: {error})."
            self._reporter.found(Found.UNCHECKED, text, "variables")

    def note_setup(self) -> None:
        with self._looking():
            self._changes.enter()

    def note(self, moment: str, *, wanted: bool = True) -> None:
        """At the start of an EPOCH or a PASS."""
        self._changes.forget(moment)
        if wanted:
            with self._looking():
                self._changes.note(moment, self._data.inputs() if moment == PASS else ())

    # Saving

    def collect(self, capture: Capture) -> None:
        source = capture.source
        found = self._find(at_end=source is None, hash_all=not capture.is_routine)
        if source and source.loader is not None:
            self._guard_against_fetch(found, capture)
        found.trees |= capture.common.trees
        found.tensors |= capture.common.tensors
        capture.common = found
        if capture.is_routine:
            capture.changed_late = self._changes.changed_late()
        capture.common.add(LAYOUT, {**self._tracked.layout(), "stage": self._parallelism.stage})

    def _guard_against_fetch(self, state: State, capture: Capture) -> None:
        """The next batch is fetched before the save, and a dataset may count its samples in a tensor.

        Small tensors are copied. A large one is hashed, and copied in later captures if a fetch has changed it.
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

        def is_spoiled() -> bool:
            changed = {name for name, now in tensors.fingerprint_all(uncopied).items() if now != before[name]}
            self._changed_by_fetch |= {name.partition("#")[0] for name in changed}
            return bool(changed)

        capture.is_spoiled = is_spoiled

    def rehearse(self, *, with_restore: bool) -> None:
        """Report now what a save could not store, and what a restore could not build from it."""
        state = self._find(at_end=False, hash_all=True)
        if with_restore and OBJECTS in state.trees:
            with self._looking():
                for name, why in rehearsal.problems(state, self._changes).items():
                    self._report_unseen(f"{name} could not be restored: {why}.", name)

    def _report_unseen(self, text: str, name: str) -> None:
        advice = f"call run.ignore({name!r})"
        if ENV_ATTEMPT in os.environ:
            advice = f"add `ignore: {json.dumps([name], ensure_ascii=False)}` to the job file"
        self._reporter.found(Found.UNSEEN, f"{text} If training does not depend on it, {advice}.", name)

    def _find(self, *, at_end: bool, hash_all: bool) -> State:
        with self._looking():
            state = State()
            for each in self._changes.capture(state, at_end=at_end, hash_all=hash_all):
                self._report_unseen(each.text, each.name)
            return state
        return self._tracked.capture(self._changes.named().values())

    # Restoring

    def reset_numbers(self, saved: SavedState) -> None:
        """Undo what loading a checkpoint of the script's own did to its set-up."""
        if saved.is_set_up_anew:
            return
        if names := self._changes.put_numbers(saved.get(NUMBERS) or ()):
            self._reporter.tell(
                f"{', '.join(names)}: set back to what the run began with, ahead of the restore"
            )
            self.note_setup()

    def rewind(self, saved: SavedState, moment: str | None) -> Objects:
        """Collective. The objects as they were at the start of the saved EPOCH or PASS, or else at the save."""
        objects = self._restoring = self._restoring or Objects(saved, self._changes, self._reporter)
        saved.live, saved.fingerprints = objects.put(moment)
        return objects

    def restore(self, saved: SavedState) -> None:
        objects = self.rewind(saved, None)
        self._restoring = None
        self._data.keep_iterators()
        for name, value in (saved.get(OLDER_SWITCHES) or {}).items():
            Switches().assign(name, value)
        self._group.together(lambda: self._require_same_names(saved))
        step = saved.manifest.step
        if not saved.has(OBJECTS) and not saved.is_import:
            text = f"the checkpoint of step {step} holds only the objects that the script tracked."
            self._reporter.found(Found.UNCHECKED, text)
        elif saved.manifest.elastic and not saved.has_same_processes:
            self._compare_processes(saved)
        elif saved.has(SETUP) and not saved.is_set_up_anew:
            self._compare_setup(saved, objects)

    def _compare_setup(self, saved: SavedState, objects: Objects) -> None:
        """What the loop has not changed is not restored, so the set-up has to have built it as before."""
        then = saved.get(SETUP)
        now = self._changes.setup.digests(objects.overwritten)
        for name in sorted(then.keys() & now.keys()):
            if then[name] != now[name] and not scopes.covers(self._tracked.variables.names, name):
                self._reporter.found(
                    Found.UNRESTORED,
                    f"{name} is set up otherwise than before step {saved.manifest.step}. "
                    "Make it the same in every attempt, for example with a seed.",
                    name,
                )

    def _compare_processes(self, saved: SavedState) -> None:
        ranks = (0, *plan.hosted(self._group.rank, self._group.size, saved.manifest.world_size))
        with saved.loader.reading():
            tables = [saved.loader.checkpoint.own(rank).trees.get(OBJECTS, {"entries": []}) for rank in ranks]
        first, *mine = (
            {(name_of_slot(each["path"], each["slot"]), each["digest"]) for each in table["entries"]}
            for table in tables
        )
        for name in sorted({name for each in mine for name, _ in each ^ first}):
            self._reporter.found(
                Found.UNRESTORED,
                f"{name} differed between the processes at step {saved.manifest.step}, and their number has "
                "changed. Use run.track_per_rank.",
                name,
            )

    def _require_same_names(self, saved: SavedState) -> None:
        """A name that resumer gave may be new: the checkpoint has that object in its table, or not at all."""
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
