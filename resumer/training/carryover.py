"""Keep with the run what other libraries need in its later attempts: compiled code, and MLflow's id for it."""

from __future__ import annotations

import contextlib
import functools
import io
import platform
import re
import time
import zipfile
from pathlib import Path

import torch
import xxhash

from resumer.patches import inductor, trackers
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.training.base.observer import Observer
from resumer.training.records.reporter import Reporter

_LIBRARY = re.compile(r"\w\w/[\w.]+\.so")


class CompiledCode(Observer):
    """Keeps what `torch.compile` has built, for an attempt on a node whose cache is empty.

    That also keeps the kernels that autotuning chose. Each rank has a file, since the cache's keys name its GPU.
    Native libraries are kept for each kind of machine, since they are built for its very processor.
    """

    def __init__(self, run: RunDir, rank: int, reporter: Reporter) -> None:
        self._path = run.path / ".compiled" / f"torch-{torch.__version__}-rank-{rank:05}"
        self._reporter = reporter
        self._size = 0
        self._began = time.time()

    def load(self, patches: contextlib.ExitStack) -> None:
        """Fill torch's cache from an earlier attempt. It only saves time, so no trouble with it may end the run."""
        try:
            with files.open_plain(self._path) as file:
                artifacts = file.read()
            torch.compiler.load_cache_artifacts(artifacts)
            self._size = len(artifacts)
            self._load_libraries()
            patches.callback(inductor.skip_preparations())
        except FileNotFoundError:
            return
        except Exception as error:
            self._reporter.tell(f"the compiled code of an earlier attempt is not used: {error!r}")

    def _load_libraries(self) -> None:
        with files.open_plain(self._libraries_path()) as file, zipfile.ZipFile(file) as archive:
            for name in filter(_LIBRARY.fullmatch, archive.namelist()):
                target = inductor.cache_folder() / name
                if not target.exists():
                    target.parent.mkdir(exist_ok=True)
                    files.replace(target, archive.read(name), sync=False)

    def _libraries_path(self) -> Path:
        features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]
        machine = xxhash.xxh3_64_hexdigest(repr([platform.platform(), *features]).encode())
        return self._path.with_name(f"{self._path.name}-{machine}.zip")

    def at_boundary(self) -> None:
        if not inductor.has_new_artifacts():
            return
        artifacts = torch.compiler.save_cache_artifacts()
        if artifacts and len(artifacts[0]) > self._size:
            self._size = len(artifacts[0])
            self._reporter.writer.submit(functools.partial(self._write, artifacts[0]))

    def _write(self, artifacts: bytes) -> None:
        with contextlib.suppress(OSError):
            files.make_folder(self._path.parent, parents=False)
            files.replace(self._path, artifacts)
            if inductor.has_built_for_cpu():
                self._write_libraries()

    def _write_libraries(self) -> None:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for path in inductor.libraries(self._began):
                archive.write(path, f"{path.parent.name}/{path.name}")
        files.replace(self._libraries_path(), packed.getvalue())


class MlflowRun(Observer):
    """Records the id that MLflow's server gives the run, so that later attempts can be told to go on with it."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def at_boundary(self) -> None:
        progress = self._reporter.progress
        if self._reporter.first and not progress.mlflow_run and trackers.note_mlflow_run(progress):
            self._reporter.flush(wait=True)
