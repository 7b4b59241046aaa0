"""Decide, phase by phase, what the script sees of its files and which of its writes are real.

| Phase    | Reads see                                  | Writes                                              |
| SET_UP   | The run's outputs as they were before it   | Discarded for those outputs, and else real          |
| REPLAY   | The files as of the checkpoint             | Discarded                                           |
| TRAINING | The real files                             | Real. The journal keeps the old version.            |
| PROOF    | The files as of the stop                   | Discarded                                           |

The outputs are the files that training has changed in any attempt, and the folders that the run has made for them.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import mmap
import os
import shutil
from collections.abc import Callable, Collection
from typing import IO, Any

from resumer.cpython import frames
from resumer.files import calls, configs, functions, history, open_files
from resumer.files.code_copy import CodeCopy
from resumer.files.journal import Journal
from resumer.files.layer import Layer
from resumer.files.scope import Scope
from resumer.files.scratch import Scratch, Use, known_as
from resumer.files.set_up import SetUp
from resumer.patches import base, tracker_calls
from resumer.rundir.layout import RunDir

current: View | None = None


class Phase(enum.Enum):
    SET_UP = enum.auto()
    REPLAY = enum.auto()
    TRAINING = enum.auto()
    PROOF = enum.auto()


class View(Layer):
    """One rank's view. A run that a release began without a journal has only its proof's step discarded."""

    def __init__(
        self,
        run: RunDir,
        attempt: int,
        rank: int,
        ignored: Collection[str],
        code: CodeCopy | None = None,
        starts_over: bool = False,
    ) -> None:
        """With `starts_over`, no checkpoint will replace what this set-up builds, so it must not find a cache."""
        super().__init__()
        self.phase = Phase.SET_UP
        self._folder = history.folder_of(run)
        self._attempt = attempt
        self._rank = rank
        self._code = code
        workdir = os.getcwd()
        self.scope = Scope(str(self._folder.parent), workdir, ignored)
        self.journal = None if run.older_ways().lacks_journal else Journal(run, attempt, rank, workdir)
        self.past = history.read(run, attempt, workdir)
        self.past.forget(self.scope.is_ignored)
        self.stale: dict[str, str] = {}
        """The files that are not as of the checkpoint, with the stamps that they had then."""
        self.on_stale_read: Callable[[str], None] = lambda path: None
        self.open_files = open_files.OpenFiles()
        self._before_replay: dict[str, str] = {}
        self._process = os.getpid()
        self._is_worker = False
        self._parent_trains = mmap.mmap(-1, 1)
        self._replay_folders: list[str] = []
        self._set_up = SetUp(run, rank, self.scope, self.past, self.journal, hides_caches=starts_over)
        if self.past.has_trained or self.past.stamps:
            self.scratch = Scratch(f"{self._folder}/scratch-{attempt}-set-up", self._set_up.earlier)

    def install(self) -> base.Undo:
        global current
        current = self
        undo = contextlib.ExitStack()
        undo.callback(globals().update, current=None)
        undo.callback(functions.install(self))
        undo.callback(tracker_calls.install(self._runs_again))
        self._ask_for_reads()
        self.open_files.adopt(self.scope.could_cover)
        os.register_at_fork(after_in_child=self._forked)
        atexit.register(self.remove_links)
        return undo.close

    def _runs_again(self) -> bool:
        return self.past.has_trained if self.phase is Phase.SET_UP else self.phase is not Phase.TRAINING

    # The phases

    def end_set_up(self) -> None:
        """Discard writes until `train`. Call it once the files are as of the checkpoint."""
        self.flush()
        with calls.below():
            self.aliases |= self._set_up.new_names.links()
            self._before_replay = {path: history.content_stamp_of(path) for path in self.open_files.watched()}
            self._enter(Phase.REPLAY if self.journal else Phase.TRAINING)

    def train(self) -> list[str]:
        """Let writes be real from now on. Return the databases and mapped files that the replay has spoiled."""
        self.flush()
        with calls.below():
            self._enter(Phase.TRAINING)
            self._parent_trains[0] = 1
            if self.journal:
                self.journal.mark(0, self.open_files.held(), self.open_files.watched())
            self._turn_to_real_files()
            mapped = (mapping.path for mapping in open_files.writable_mappings())
            copies = [known_as(path) for path in mapped if path.startswith(f"{self._folder}/scratch-")]
            stamps = self._before_replay
            return copies + [path for path in stamps if history.content_stamp_of(path) != stamps[path]]

    def _turn_to_real_files(self) -> None:
        for descriptor, real in open_files.descriptors():
            path = self.open_files.paths.get(descriptor, "")
            if real.startswith(f"{self._folder}/scratch-"):
                self._turn(descriptor, known_as(real), appends=open_files.is_writable(descriptor))
            elif real == f"{path} (deleted)" and path in self.past.stamps:  # The rollback has replaced it.
                self._turn(descriptor, path, appends=True)

    def mark(self, save: int) -> None:
        """Note that the state is being captured for the save of this number."""
        self.flush()
        if self.journal and self.phase is Phase.TRAINING:
            with calls.below():
                self.journal.mark(save, self.open_files.held(), self.open_files.watched())

    def prove(self) -> None:
        """Discard all writes from now on, those to open files too."""
        self.flush()
        with calls.below():
            held = self.open_files.held()
            open_files.make_mappings_private(self.open_files.editable)
            self._enter(Phase.PROOF)
            for descriptor, path in open_files.descriptors():
                if path in held and open_files.is_writable(descriptor):
                    self._turn(descriptor, path, appends=True)
            self.open_files.paths.clear()
            for path in held:
                if self.journal:
                    self.journal.changed(path)

    def flush(self) -> None:
        tracker_calls.flush()
        self.open_files.flush()

    def remove_scratch(self) -> None:
        """Remove what was discarded. Call it when all ranks train."""
        for folder in self._folder.glob("scratch-*"):
            shutil.rmtree(folder, ignore_errors=True)

    def _enter(self, phase: Phase) -> None:
        self.phase = phase
        root = f"{self._folder}/scratch-{self._attempt}-{phase.name.lower()}"
        self.scratch = None if phase is Phase.TRAINING else Scratch(root)
        self._ask_for_reads()

    def _ask_for_reads(self) -> None:
        in_set_up = self.phase is Phase.SET_UP
        paths = [*self.aliases, *self.stale, *(self._code.names if self._code else ())]
        if in_set_up:
            paths += self._set_up.paths_to_watch()
        has_no_link = any(os.path.isdir(new) and not os.path.islink(new) for new in self.aliases)
        calls.names = set(map(os.path.basename, paths))
        calls.links = self.scratch is not None
        calls.endings = configs.SUFFIXES if in_set_up else ()
        if self.phase in (Phase.REPLAY, Phase.PROOF) or has_no_link or len(calls.layers) > 1:
            calls.endings = ("",)

    def _turn(self, descriptor: int, path: str, *, appends: bool) -> None:
        """Have an open descriptor lead to the file that the path now stands for."""
        use = Use.APPEND if appends else Use.READ
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):  # Its folder has gone since.
            real = self.scratch.to_change(path, use) if self.scratch else path
            if self.journal and not self.scratch and appends:
                may_seek = not open_files.has_flag(descriptor, os.O_APPEND)
                self.journal.changing(path, use, is_open=True, may_seek=may_seek)
            open_files.redirect(descriptor, real, appends=appends)
            if appends:
                self.open_files.paths[descriptor] = path

    def _forked(self) -> None:
        """Leave a loader's worker out: it runs ahead of the checkpoint, and what it writes is a cache."""
        if any(frame.f_globals.get("__name__") == "torch.utils.data.dataloader" for frame in frames.stack()):
            self._is_worker = True
            self._enter(Phase.TRAINING)

    # The calls

    def resolve(self, path: str, follow: bool = True, links: int = 0) -> str:
        if self.phase in (Phase.SET_UP, Phase.REPLAY) and self._parent_trains[0]:
            self._enter(Phase.TRAINING)  # This is a child that was forked earlier.
        return super().resolve(path, follow, links)

    def route(self, path: str, use: Use) -> str:
        if use in (Use.READ, Use.LOOK):
            return self._to_read(path, use)
        is_large = use is Use.EDIT and os.path.isfile(path) and os.path.getsize(path) > history.LARGE_BYTES
        if is_large and self.find(path) == path:  # Most likely it is a data set, which is not worth its copy.
            self.changing(path, Use.DATABASE)
            return path
        if self.phase is Phase.SET_UP and use is not Use.TOUCH and self._covers(path, use):
            path = self._alias(path, use)
        is_own_folder = self.phase is Phase.SET_UP and use is Use.FOLDER and self._set_up.makes_again(path)
        if is_own_folder and self.scratch and self.find(path) == path and os.path.isdir(path):
            return self.scratch.unused()  # It was not there when this call was first made.
        is_made_again = use in (Use.CREATE, Use.FOLDER) and path in self.past.stamps
        if self.phase is Phase.REPLAY and self.scratch and is_made_again and not self.scratch.has(path):
            if os.path.isdir(path):  # It was not there when this code first ran.
                return self.scratch.unused()
            self.scratch.hide(path)
        return super().route(path, use)

    def _to_read(self, path: str, use: Use) -> str:
        found = self.find(path)
        if self._code and (found == path or not (self.scratch and self.scratch.has(path))):
            found = self._code.to_read(path, in_set_up=self.phase is Phase.SET_UP) or found
        if self.phase is Phase.SET_UP and use is Use.READ:
            self._set_up.note_read(path, found)
        may_be_stale = self.phase in (Phase.REPLAY, Phase.TRAINING) and path in self.stale
        if may_be_stale and self.stale[path] != history.stamp_of(path):
            self.on_stale_read(path)
        return found

    def discards(self, path: str, use: Use) -> bool:
        if self.scratch is None:
            return False
        is_new_folder = (
            use is Use.FOLDER and not os.path.lexists(path) and os.path.isdir(os.path.dirname(path))
        )
        if is_new_folder and self.phase is not Phase.PROOF and not self.scratch.has(path):
            if self.phase is Phase.REPLAY:
                self._replay_folders.append(path)
            return False  # Training may go on to use it.
        if self.phase is Phase.SET_UP:
            is_in_scratch = self.scratch.has(path) or not os.path.isdir(os.path.dirname(path))
            found = is_in_scratch or self._set_up.is_output(path, use)
        elif self.phase is Phase.REPLAY and use is Use.EDIT and path not in self.past.stamps:
            found = self.scratch.has(path) or not os.path.exists(path)  # Training may keep a mapping of it.
        else:
            found = True
        if found:
            calls.names.add(os.path.basename(path))
        return found and self._covers(path, use)

    def remove(self, path: str, *, is_folder: bool) -> bool:
        if self.phase is Phase.REPLAY and path in self.past.stamps and not os.path.lexists(self.find(path)):
            return True  # This code removed it when it first ran.
        return super().remove(path, is_folder=is_folder)

    def rename(self, old: str, new: str) -> None:
        if self._code and not self.discards(new, Use.REMOVE):
            self._code.written(new)
        is_draft = old in self._set_up.written or self.scope.is_temporary(old)
        if self.scratch and not is_draft and self.discards(new, Use.REMOVE):
            calls.names.add(os.path.basename(old))
            self.scratch.rename(old, new)  # Moved into the scratch folder, a real file would be lost.
            return
        super().rename(old, new)
        for path in self.open_files.follow_rename(old, new):
            self.changing(path, Use.APPEND)

    def changing(self, path: str, use: Use) -> None:
        if self._code and use is not Use.TOUCH:
            self._code.written(path, is_removed=use is Use.REMOVE)
        configs.note_written(path, in_set_up=self.phase is Phase.SET_UP)
        if not self._covers(path, use):
            return
        if use is Use.WRITE or use is Use.REMOVE:
            self.stale.pop(path, None)
        if not self.journal or is_special(path) or self._is_worker:
            return
        if use is Use.DATABASE:
            self._database_opens(self.journal, path)
        elif self.phase is Phase.SET_UP:
            self._set_up.note_change(path, use)
        elif not (use in (Use.CREATE, Use.FOLDER) and os.path.lexists(path)):
            site = self._set_up.new_names.missed.get(path, "") if use is Use.FOLDER else ""
            self.journal.changing(path, use, site=site, is_open=self.open_files.has(path))

    def _database_opens(self, journal: Journal, path: str) -> None:
        if path in self.open_files.databases:
            return
        if self.phase is Phase.REPLAY:
            self._before_replay[path] = history.content_stamp_of(path)
        elif self.phase is not Phase.SET_UP:
            journal.watch(path)
        self.open_files.databases.add(path)

    def changed(self, path: str) -> None:
        if self.journal and not self.open_files.has(path) and self.find(path) == path:
            self.journal.changed(path)

    def opened(self, path: str | None, descriptor: int, file: IO[Any] | None = None) -> None:
        path = path and self.aliases.get(path, path)
        if path and os.path.isfile(self.find(path)) and self._covers(path, Use.APPEND):
            self.open_files.paths[descriptor] = path
            if open_files.has_flag(descriptor, os.O_RDWR) and path not in self._set_up.emptied:
                self.open_files.editable.add(path)
        elif path:
            self.open_files.paths.pop(descriptor, None)
        elif file and descriptor in self.open_files.paths:
            self.open_files.add_object(file)

    def closed(self, descriptor: int) -> None:
        path = self.open_files.paths.pop(descriptor, None)
        if path:
            self.changed(path)

    def _covers(self, path: str, use: Use) -> bool:
        return self.scope.covers(path, use, in_set_up=self.phase is Phase.SET_UP)

    # Names that differ in each attempt

    def _alias(self, path: str, use: Use) -> str:
        """Return the name that the path had in the first attempt, and use that from now on."""
        first = self._set_up.new_names.being_made(path, use)
        if first:
            self.aliases[path] = first
            self._ask_for_reads()
        return first or path

    def missed(self, given: object) -> bool:
        if self.phase is not Phase.SET_UP or not isinstance(given, (str, os.PathLike)):
            return False
        return self._set_up.new_names.link_missed(self.resolve(os.path.abspath(given)))

    def remove_links(self) -> None:
        """Remove this attempt's links, and the folders that code which ran again has made for nothing."""
        if os.getpid() != self._process:
            return
        with calls.below():
            for folder in reversed(self._replay_folders):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            if self.journal and self._rank == 0:
                self._set_up.remove_links()


def is_special(path: str) -> bool:
    """Return whether the path is a pipe, a socket or a device."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
