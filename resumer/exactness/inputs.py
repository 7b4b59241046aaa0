"""What a run is given from outside: its code, its configuration files, its arguments and the job's variables.

A checkpoint has a digest of each. One that differs on a resume leaves a mark in `status`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import xxhash

from resumer.cpython import frames
from resumer.exactness import trace
from resumer.files import configs
from resumer.job import secrets
from resumer.rundir import files
from resumer.rundir.layout import RunDir

_FILE = "file "
_LIBRARY = "library "
_ENV = "env "
_REFRESHES = "refreshes"


class Inputs:
    """Collects the digests on rank 0. `env` is the job's own, or None for a script that has no job."""

    def __init__(self, run: RunDir, env: Mapping[str, str] | None) -> None:
        self._run = run
        self._env = env
        self._folders = {"<code>": str(run.code), "<workdir>": os.getcwd()}
        self._code: dict[str, str | None] = {}
        self._libraries: dict[str, str] = {}
        self._modules_seen = 0
        self._refreshes = sum(name.startswith("code-until-attempt-") for name in files.folders(run.path))

    def get(self) -> dict[str, str]:
        """Return the digests, for a checkpoint's manifest."""
        self.note_modules()
        read = {path: digest for path, digest in configs.read.items() if self._is_configuration(path)}
        of_files = {
            _FILE + self._label(path): digest for path, digest in (self._code | read).items() if digest
        }
        return of_files | self._libraries | self._variables() | {_REFRESHES: str(self._refreshes)}

    def changes(self, then: Mapping[str, str]) -> list[str]:
        """Describe each input that has changed. A file that is gone does not count: it may have been one attempt's."""
        changes = []
        if then.get(_REFRESHES, str(self._refreshes)) != str(self._refreshes):
            changes.append("the code was renewed by --refresh-code")
        for key, digest in then.items():
            if key.startswith(_FILE):
                folder, slash, rest = key.removeprefix(_FILE).partition("/")
                path = self._folders.get(folder, folder) + slash + rest
                if (configs.read.get(path) or configs.digest(path) or digest) != digest:
                    changes.append(f"{rest if folder else path} changed")
        self.note_modules()
        for key, digest in self._libraries.items():
            if then.get(key, digest) != digest:
                changes.append(f"the installed {key.removeprefix(_LIBRARY)} changed")
        now = self._variables()
        if _ENV in then and _ENV in now:
            names = {
                key
                for key in then.keys() | now.keys()
                if key.startswith(_ENV) and then.get(key) != now.get(key)
            }
            changes += [f"env.{name.removeprefix(_ENV)} changed" for name in sorted(names)]
        return changes

    def _variables(self) -> dict[str, str]:
        if self._env is None:
            return {}
        digests = {_ENV: ""}
        for name, value in self._env.items():
            if value != secrets.HIDDEN and name != trace.ENV_PROBE:
                digests[_ENV + name] = xxhash.xxh3_64_hexdigest(os.fsencode(value))
        return digests

    def note_modules(self) -> None:
        """Hash the script's modules that are new. Call it early: a file may be edited after it was imported."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            for name, path in frames.edited_libraries.items():
                self._libraries.setdefault(_LIBRARY + name, configs.digest(path) or "")
            names = (
                vars(module).get("__file__")
                for module in list(sys.modules.values())
                if type(module) is type(sys)
            )
            for file in (*names, *(frame.f_code.co_filename for frame in frames.script_frames())):
                if (
                    isinstance(file, str)
                    and not frames.is_library_file(file)
                    and len(self._code) < configs.MAX_FILES
                ):
                    path = os.path.abspath(file)
                    self._code[path] = self._code.get(path) or configs.digest(path)

    def _is_configuration(self, path: str) -> bool:
        if (
            path in configs.written
            or frames.is_library_file(path)
            or path.startswith(("/proc/", "/sys/", "/etc/"))
        ):
            return False
        file = Path(path)
        inside_run = file.is_relative_to(self._run.path) and not file.is_relative_to(self._run.code)
        return not inside_run and "/.cache/" not in path

    def _label(self, path: str) -> str:
        """Return a name for the path that holds when the run and its project are moved."""
        inside = ((label, folder) for label, folder in self._folders.items() if path.startswith(f"{folder}/"))
        return next((label + path.removeprefix(folder) for label, folder in inside), path)
