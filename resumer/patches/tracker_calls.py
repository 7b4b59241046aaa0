"""Stand between the script and wandb, MLflow and TensorBoard.

What code that runs again logs is dropped. What a look logs is held back, in case it turns out to be none. All other
numbers are also given to `on_values`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from resumer.patches import base

on_values: Callable[[Mapping[str, Any]], None] | None = None
_held_back: list[Callable[[], object]] | None = None
_writers: weakref.WeakSet[Any] = weakref.WeakSet()


def install(runs_again: Callable[[], bool]) -> base.Undo:
    """Patch each tracker as it is imported. A method that has moved is left alone."""
    undo = contextlib.ExitStack()
    gate = _Gate(runs_again, undo)
    patches = {
        "wandb.sdk.wandb_run": gate.patch_wandb,
        "mlflow.tracking._tracking_service.client": gate.patch_mlflow,
        "tensorboard.summary.writer.event_file_writer": gate.patch_events,
        "tensorboardX.event_file_writer": gate.patch_events,
    }
    for module, patch in patches.items():
        undo.callback(base.after_import(module, patch))
    return undo.close


def hold_back() -> None:
    global _held_back
    _held_back = []


def release() -> None:
    """Log what was held back."""
    global _held_back
    calls = _held_back or []
    _held_back = None
    for call in calls:
        with contextlib.suppress(Exception):  # The script may have finished that tracker run since.
            call()


def flush() -> None:
    """Write what TensorBoard's threads hold."""
    for writer in list(_writers):
        with contextlib.suppress(OSError, ValueError):  # It is closed.
            writer.flush()


class _Gate:
    def __init__(self, runs_again: Callable[[], bool], undo: contextlib.ExitStack) -> None:
        self._runs_again = runs_again
        self._undo = undo

    def _replace(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Have `around` called in place of a method, with that method as its first argument."""
        plain = getattr(owner, name, None)
        if plain:

            @functools.wraps(plain)
            def method(*args: Any, **options: Any) -> Any:
                return around(plain, *args, **options)

            self._undo.callback(base.replace(owner, name, method))

    def _unless_again(self, plain: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        return None if self._runs_again() else plain(*args, **options)

    def _log(self, values: Mapping[str, Any], call: Callable[[], Any]) -> Any:
        if self._runs_again():
            return None
        if _held_back is not None:
            return _held_back.append(call)
        if on_values and values:
            on_values(values)
        return call()

    def patch_wandb(self, module: ModuleType) -> None:
        def log(plain: Callable[..., Any], run: Any, data: Any, *args: Any, **options: Any) -> Any:
            values = dict(_flat(data)) if isinstance(data, Mapping) else {}
            return self._log(values, functools.partial(plain, run, copy.copy(data), *args, **options))

        def alert(plain: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            return self._log({}, functools.partial(plain, *args, **options))

        owner = getattr(module, "Run", None)
        self._replace(owner, "log", log)
        self._replace(owner, "alert", alert)
        for name in ("log_artifact", "log_model"):
            self._replace(owner, name, self._unless_again)

    def patch_mlflow(self, module: ModuleType) -> None:
        def log_metric(
            plain: Callable[..., Any],
            client: Any,
            run_id: str,
            key: str,
            value: Any,
            *args: Any,
            **options: Any,
        ) -> Any:
            call = functools.partial(plain, client, run_id, key, value, *args, **options)
            return self._log({key: value}, call)

        def log_batch(
            plain: Callable[..., Any], client: Any, run_id: str, metrics: Any = (), *args: Any, **options: Any
        ) -> Any:
            values = {metric.key: metric.value for metric in metrics}
            if _held_back is None and not self._runs_again():
                return self._log(values, functools.partial(plain, client, run_id, metrics, *args, **options))
            self._log(values, functools.partial(plain, client, run_id, metrics))
            # Parameters and tags go through: they say what this attempt is, and each is stored once.
            return plain(client, run_id, (), *args, **options)

        owner = getattr(module, "TrackingServiceClient", None)
        self._replace(owner, "log_metric", log_metric)
        self._replace(owner, "log_batch", log_batch)
        for name in ("log_artifact", "log_artifacts"):
            self._replace(owner, name, self._unless_again)

    def patch_events(self, module: ModuleType) -> None:
        def add_event(plain: Callable[..., Any], writer: Any, event: Any) -> None:
            _writers.add(writer)
            if not (self._runs_again() and event.HasField("summary")):  # A look's are undone with its files.
                if on_values:
                    on_values(dict(_scalars_in(event)))
                plain(writer, event)

        self._replace(getattr(module, "EventFileWriter", None), "add_event", add_event)


def _flat(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values in nested dicts under the dotted names that wandb gives them."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _scalars_in(event: Any) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, value.simple_value
        elif value.metadata.plugin_data.plugin_name == "scalars":  # as `new_style=True` writes them
            for number in (*value.tensor.float_val, *value.tensor.double_val):
                yield value.tag, number
