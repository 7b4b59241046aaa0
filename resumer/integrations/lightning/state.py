"""What a Lightning fit holds beyond its model and optimizers: counters, callbacks and metrics.

Lightning's own restart cannot go on from the middle of an epoch exactly. So to Lightning every attempt is
a new fit, and its counters are put back from under it, at the moment that it asks for a batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchmetrics import Metric

from resumer.files import first_name_of
from resumer.integrations.lightning import packages
from resumer.integrations.lightning.loggers import CsvRows

_METRIC_DICTS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def _trackers(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the counters of a loop and of those inside it, with their paths."""
    loops = packages.of(loop.trainer).loops
    for name, value in vars(loop).items():
        if isinstance(value, loops.progress._BaseProgress):
            yield prefix + name, value
        elif isinstance(value, loops.loop._Loop):
            yield from _trackers(value, f"{prefix}{name}.")


def _metric_state(metric: Any) -> dict[str, Any]:
    return {
        **{name: getattr(metric, name) for name in metric._defaults},
        "_update_count": metric._update_count,
    }


def _set_metric_state(metric: Any, state: dict[str, Any]) -> None:
    for name, value in {**state, "_computed": None}.items():
        setattr(metric, name, value)


class FitState:
    """Saves and restores all that, as the object tracked under `_lightning`."""

    def __init__(self, trainer: Any, ours: object, rows: CsvRows) -> None:
        self.package = packages.of(trainer)
        self.rows = rows
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.ours = ours
        self.epoch_loop = trainer.fit_loop.epoch_loop
        self.results = results = self.epoch_loop._results
        self.waiting: dict[str, Any] = {}
        """Running means of logged values. Lightning makes each only when it is next logged."""
        update = results.update_metrics

        def update_from_where_it_was(key: str, *args: Any) -> None:
            if key in self.waiting:
                _set_metric_state(results[key], self.waiting.pop(key))
            update(key, *args)

        results.update_metrics = update_from_where_it_was

    def _stateful(self) -> dict[str, Any]:
        """Return the parts that have a `state_dict`, by name."""
        trainer = self.trainer
        parts = {f"callback {callback.state_key}": callback for callback in trainer.callbacks}
        parts |= {f"scheduler {n}": config.scheduler for n, config in enumerate(trainer.lr_scheduler_configs)}
        parts |= dict(_trackers(trainer.fit_loop)) | {"precision": trainer.precision_plugin, "csv": self.rows}
        return parts | ({"datamodule": trainer.datamodule} if trainer.datamodule is not None else {})

    def _with_hooks(self) -> list[Any]:
        """Return the callbacks that keep state through the checkpoint hooks, as weight averaging does."""
        callbacks = (callback for callback in self.trainer.callbacks if callback is not self.ours)
        default = self.package.Callback.on_save_checkpoint
        return [callback for callback in callbacks if type(callback).on_save_checkpoint is not default]

    def _reloading(self) -> list[tuple[Any, str]]:
        return [
            (self.trainer.fit_loop, "_last_train_dl_reload_epoch"),
            (self.epoch_loop.val_loop, "_last_val_dl_reload_epoch"),
        ]

    def _reload(self, loop: Any, name: str, epoch: float) -> None:
        """Ask for the loaders as in the epoch in which they were last loaded."""
        if self.trainer.reload_dataloaders_every_n_epochs and 0 <= epoch != getattr(loop, name):
            progress = self.trainer.fit_loop.epoch_progress.current
            now = progress.processed
            progress.processed = epoch
            loop._combined_loader = None
            loop.setup_data()
            progress.processed = now
        setattr(loop, name, epoch)

    def state_dict(self) -> dict[str, Any]:
        trainer = self.trainer
        states = {name: part.state_dict() for name, part in self._stateful().items()}
        means = {key: mean for key, mean in self.results.items() if mean.is_tensor and not mean.has_reset}
        metrics = {name: module for name, module in self.module.named_modules() if isinstance(module, Metric)}
        return {
            "parts": {name: state for name, state in states.items() if state},
            "stepped": self.epoch_loop._batches_that_stepped,
            "should_stop": trainer.should_stop,
            "seen": {name: dict(getattr(trainer._logger_connector, name)) for name in _METRIC_DICTS},
            "means": self.waiting | {key: _metric_state(mean) for key, mean in means.items()},
            "metrics": {name: _metric_state(metric) for name, metric in metrics.items()},
            "hooks": self._from_hooks(),
            "reloaded": [getattr(loop, name) for loop, name in self._reloading()],
        }

    def _from_hooks(self) -> dict[str, Any] | None:
        """Return what the script's `on_save_checkpoint` hooks would add to a checkpoint, or None if it has none."""
        trainer = self.trainer
        module = self.module
        default = self.package.LightningModule.on_save_checkpoint
        if not self._with_hooks() and type(module).on_save_checkpoint is default:
            return None
        checkpoint = {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        checkpoint["state_dict"] = module.state_dict()  # The same tensors as the model's, so stored once.
        for callback in self._with_hooks():
            callback.on_save_checkpoint(trainer, module, checkpoint)
        module.on_save_checkpoint(checkpoint)
        return checkpoint

    def _drop_replaced_scheduler(self, parts: dict[str, Any]) -> None:
        """Make way for weight averaging's scheduler, which that callback builds again as the epoch starts."""
        for callback in self.trainer.callbacks:
            if isinstance(callback, self.package.callbacks.StochasticWeightAveraging):
                saved = parts.get(f"callback {callback.state_key}", {})
                if saved.get("scheduler_state") and not callback._initialized:
                    self.trainer.lr_scheduler_configs.clear()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        self._drop_replaced_scheduler(state["parts"])
        for callback in trainer.checkpoint_callbacks:  # In another folder it would forget its best model.
            if getattr(callback, "dirpath", None):
                callback.dirpath = first_name_of(str(callback.dirpath))
        for name, part in self._stateful().items():
            if name in state["parts"]:
                part.load_state_dict(state["parts"][name])
        self.epoch_loop._batches_that_stepped = state["stepped"]
        trainer.should_stop = state["should_stop"]
        for name, values in state["seen"].items():
            setattr(trainer._logger_connector, name, values)
        for (loop, name), epoch in zip(self._reloading(), state.get("reloaded", ()), strict=False):
            self._reload(loop, name, epoch)
        self.waiting = state["means"]
        for key in self.waiting.keys() & self.results.keys():
            _set_metric_state(self.results[key], self.waiting.pop(key))
        for name, values in state["metrics"].items():
            _set_metric_state(self.module.get_submodule(name), values)
        if state["hooks"] is not None:
            self.module.on_load_checkpoint(state["hooks"])
            for callback in self._with_hooks():
                callback.on_load_checkpoint(trainer, self.module, state["hooks"])
