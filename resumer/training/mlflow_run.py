"""MLflow's server gives a run its id. Record that id, so that later attempts can be told to go on with it."""

from __future__ import annotations

import os
import sys
import urllib.parse

from resumer.training.base.observer import Observer
from resumer.training.records.reporter import Reporter


class MlflowRun(Observer):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def at_boundary(self) -> None:
        progress = self._reporter.progress
        fluent = sys.modules.get("mlflow.tracking.fluent")
        if fluent and self._reporter.first and not progress.mlflow_run and (run := fluent.active_run()):
            progress.mlflow_run = run.info.run_id
            uri = urllib.parse.urlsplit(sys.modules["mlflow"].get_tracking_uri())
            if uri.scheme in ("", "file", "sqlite"):
                path = urllib.parse.unquote(uri.path)
                progress.mlflow_path = os.path.abspath(path[1:] if uri.scheme == "sqlite" else path)
            self._reporter.flush(wait=True)
