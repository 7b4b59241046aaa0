"""Keep the variables that make all attempts one tracker run from clashing with what the script asks of the tracker."""

from __future__ import annotations

import functools
import os
import sys
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resumer.patches import base
from resumer.rundir import files
from resumer.rundir.records import Progress

BRANCHED_RUN = "wandb-run"
"""In the run directory: the id of the run that `fork_from` or `resume_from` has led to."""


def install(variables: Mapping[str, str], run: Path, attempt: int) -> None:
    """Patch the trackers as they are imported. `variables` are those that resumer has set, and not the user."""
    if "MLFLOW_RUN_ID" in variables:
        patch = functools.partial(_tag_changed_parameters, variables["MLFLOW_RUN_ID"], attempt)
        base.after_import("mlflow.tracking.client", patch)
    if "WANDB_RESUME" in variables:
        base.after_import("wandb", functools.partial(_branch_once, run / BRANCHED_RUN))
        if attempt > 1:
            base.after_import("wandb.sdk.wandb_config", _allow_changed_config)


def note_mlflow_run(progress: Progress) -> bool:
    """Note the id that MLflow's server has given the run, for later attempts. Return whether it has one."""
    fluent = sys.modules.get("mlflow.tracking.fluent")
    run = fluent.active_run() if fluent else None
    if run:
        progress.mlflow_run = run.info.run_id
        uri = urllib.parse.urlsplit(sys.modules["mlflow"].get_tracking_uri())
        if uri.scheme in ("", "file", "sqlite"):
            path = urllib.parse.unquote(uri.path)
            progress.mlflow_path = os.path.abspath(path[1:] if uri.scheme == "sqlite" else path)
    return bool(run)


def _tag_changed_parameters(continued: str, attempt: int, module: Any) -> None:
    """Log a parameter as a tag if an earlier attempt gave it another value. MLflow never lets one change."""
    original_param = module.MlflowClient.log_param
    original_batch = module.MlflowClient.log_batch

    def as_first_logged(client: Any, run_id: str, params: Any) -> Any:
        if run_id != continued or not params:
            return params
        known = client.get_run(run_id).data.params
        for param in params:
            if known.get(param.key, param.value) != param.value:
                client.set_tag(run_id, f"attempt-{attempt}.{param.key}", param.value)
        return [module.Param(param.key, known.get(param.key, param.value)) for param in params]

    def log_param(client: Any, run_id: str, key: str, value: Any, *more: Any, **options: Any) -> Any:
        (param,) = as_first_logged(client, run_id, [module.Param(key, str(value))])
        result = original_param(client, run_id, key, param.value, *more, **options)
        return value if isinstance(result, str) else result  # It returns its value, or else a future.

    def log_batch(
        client: Any, run_id: str, metrics: Any = (), params: Any = (), *more: Any, **options: Any
    ) -> Any:
        return original_batch(
            client, run_id, metrics, as_first_logged(client, run_id, params), *more, **options
        )

    base.replace(module.MlflowClient, "log_param", log_param)
    base.replace(module.MlflowClient, "log_batch", log_batch)


def _branch_once(record: Path, wandb: Any) -> None:
    """Let the first `init` branch from another run, and have later attempts resume what it made."""
    original = getattr(wandb, "init", None)
    if original is None:  # The folder of wandb's logs can be imported too.
        return
    branches = {name: os.environ.pop(f"WANDB_{name.upper()}", None) for name in ("fork_from", "resume_from")}

    @functools.wraps(original)
    def init(*args: Any, **options: Any) -> Any:
        settings = options.get("settings") or {}
        if isinstance(settings, wandb.Settings):
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        branch = {name: options.get(name) or settings.get(name) or value for name, value in branches.items()}
        if not any(branch.values()):
            return original(*args, **options)
        options["settings"] = {name: value for name, value in settings.items() if name not in branch}
        if record.exists():
            resuming = {**dict.fromkeys(branch), "id": record.read_text(), "resume": "allow"}
            return original(*args, **options | resuming)
        defaults = wandb.setup().settings
        defaults.resume = None
        defaults.run_id = None
        run = original(*args, **options | branch)
        files.replace(record, run.id)
        return run

    base.replace(wandb, "init", init)


def _allow_changed_config(module: Any) -> None:
    """Let the script overwrite the values that a resumed run has brought along."""
    original = getattr(module.Config, "_sanitize", None)
    if original:  # A wandb that has moved the name is no reason to refuse the run.
        base.replace(
            module.Config,
            "_sanitize",
            lambda config, key, value, *_, **__: original(config, key, value, True),
        )
