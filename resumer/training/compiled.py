"""Keep what `torch.compile` has built with the run, for an attempt on a node whose cache is empty.

That also keeps the kernels that autotuning chose. Each rank has a file, since the cache's keys name its GPU.
"""

from __future__ import annotations

import contextlib
import functools
import sys

import torch

from resumer.rundir import files
from resumer.rundir.layout import RunDir
from resumer.training.loop.observer import Observer
from resumer.training.records.reporter import Reporter


class CompiledCode(Observer):
    def __init__(self, run: RunDir, rank: int, reporter: Reporter) -> None:
        self._path = run.path / ".compiled" / f"torch-{torch.__version__}-rank-{rank:05}"
        self._reporter = reporter
        self._size = 0

    def load(self) -> None:
        """It only saves time, so no trouble with it may end the run."""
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
        if not has_new_artifacts():
            return
        artifacts = torch.compiler.save_cache_artifacts()
        if artifacts and len(artifacts[0]) > self._size:
            self._size = len(artifacts[0])
            self._reporter.writer.submit(functools.partial(self._write, artifacts[0]))

    def _write(self, artifacts: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            files.replace(self._path, artifacts)


def has_new_artifacts() -> bool:
    """By a private name. With a torch that has moved it, nothing is kept."""
    manager = getattr(sys.modules.get("torch.compiler._cache"), "CacheArtifactManager", None)
    return bool(getattr(manager, "need_serialize", bool)())
