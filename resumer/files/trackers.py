"""Drop what code that runs again logs to wandb, MLflow and TensorBoard, and flush what TensorBoard's threads hold."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from resumer.patches import after_import, base

_LOGGING = {
    "wandb.sdk.wandb_run": ("Run", "log log_artifact log_model alert"),
    "mlflow.tracking._tracking_service.client": (
        "TrackingServiceClient",
        "log_metric log_artifact log_artifacts",
    ),
}
_EVENT_WRITERS = "tensorboard.summary.writer.event_file_writer"
_writers: weakref.WeakSet[Any] = weakref.WeakSet()


def install(runs_again: Callable[[], bool]) -> base.Undo:
    """Patch each tracker as it is imported. A method that has moved is left alone."""
    undo = contextlib.ExitStack()

    def mute(module: Any) -> None:
        class_name, methods = _LOGGING[module.__name__]
        owner: Any = getattr(module, class_name, None)
        for name in methods.split():
            if hasattr(owner, name):
                undo.callback(base.replace(owner, name, _unless(runs_again, getattr(owner, name))))
        if hasattr(owner, "log_batch"):
            undo.callback(base.replace(owner, "log_batch", _without_metrics(runs_again, owner.log_batch)))

    for module in _LOGGING:
        undo.callback(after_import.install(module, mute))
    undo.callback(after_import.install(_EVENT_WRITERS, functools.partial(_note_writers, undo, runs_again)))
    return undo.close


def flush() -> None:
    for writer in list(_writers):
        with contextlib.suppress(OSError, ValueError):  # It is closed.
            writer.flush()


def _unless(runs_again: Callable[[], bool], plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def log(*args: Any, **keywords: Any) -> Any:
        return None if runs_again() else plain(*args, **keywords)

    return log


def _without_metrics(runs_again: Callable[[], bool], plain: Callable[..., Any]) -> Callable[..., Any]:
    """Let MLflow's parameters and tags through: they say what this attempt is, and each is stored once."""

    @functools.wraps(plain)
    def log_batch(client: Any, run_id: str, metrics: Any = (), *more: Any, **keywords: Any) -> Any:
        return plain(client, run_id, () if runs_again() else metrics, *more, **keywords)

    return log_batch


def _note_writers(undo: contextlib.ExitStack, runs_again: Callable[[], bool], module: Any) -> None:
    plain = module.EventFileWriter.add_event

    def add_event(writer: Any, event: Any) -> None:
        _writers.add(writer)
        if not (runs_again() and event.HasField("summary")):
            plain(writer, event)

    undo.callback(base.replace(module.EventFileWriter, "add_event", add_event))
