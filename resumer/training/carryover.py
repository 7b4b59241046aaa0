"""Keep with the run what other libraries need in its later attempts: compiled code, and MLflow's id for it."""

from __future__ import annotations

import contextlib
import functools
import sys

import torch

from resumer.patches import tracker_runs
from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.training.base.observer import Observer
from resumer.training.records.reporter import Reporter


class CompiledCode(Observer):
    """Keeps what `torch.compile` has built, for an attempt on a node whose cache is empty.

    That also keeps the kernels that autotuning chose. Each rank has a file, since the cache's keys name its GPU.
    """

    def __init__(self, run: RunDir, rank: int, reporter: Reporter) -> None:
        self._path = run.path / ".compiled" / f"torch-{torch.__version__}-rank-{rank:05}"
        self._reporter = reporter
        self._size = 0

    def load(self) -> None:
        """Fill torch's cache from an earlier attempt. It only saves time, so no trouble with it may end the run."""
        try:
            with files.open_plain(self._path) as file:
                artifacts = file.read()
            torch.compiler.load_cache_artifacts(artifacts)
            self._size = len(artifacts)
        except FileNotFoundError:
            return
        except Exception as error:
            self._reporter.tell(f"the compiled code of an earlier attempt is not used: {error!r}")

    def at_boundary(self) -> None:
        if not _has_new_artifacts():
            return
        artifacts = torch.compiler.save_cache_artifacts()
        if artifacts and len(artifacts[0]) > self._size:
            self._size = len(artifacts[0])
            self._reporter.writer.submit(functools.partial(self._write, artifacts[0]))

    def _write(self, artifacts: bytes) -> None:
        with contextlib.suppress(OSError):
            files.make_folder(self._path.parent, parents=False)
            files.replace(self._path, artifacts)


def _has_new_artifacts() -> bool:
    """Ask torch's cache by its private name. If that has moved, the compiler only does its work again."""
    manager = getattr(sys.modules.get("torch.compiler._cache"), "CacheArtifactManager", None)
    return bool(getattr(manager, "need_serialize", bool)())


class MlflowRun(Observer):
    """Records the id that MLflow's server gives the run, so that later attempts can be told to go on with it."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def at_boundary(self) -> None:
        progress = self._reporter.progress
        if self._reporter.first and not progress.mlflow_run and tracker_runs.note_mlflow_run(progress):
            self._reporter.flush(wait=True)
