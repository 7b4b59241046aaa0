"""`Trainer(callbacks=[resumer.lightning.Resumer()])`.

The private names of Lightning that resumer needs are in this package.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from typing import TYPE_CHECKING, Any

import numpy as np

from resumer.errors import InputError
from resumer.integrations.driver import Driver
from resumer.integrations.lightning import packages
from resumer.integrations.lightning.data import Fetcher
from resumer.integrations.lightning.loggers import CsvRows, keep_logger_folders
from resumer.integrations.lightning.state import FitState
from resumer.ipc.status_page import ENV_ATTEMPT
from resumer.log import log
from resumer.patches import ddp, loader_workers
from resumer.training import start as runs
from resumer.training.coordination import wire
from resumer.training.run import Run
from resumer.training.state import randomness

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = packages.first().Callback

_KEY = "resumer_random_states"
_FITS = itertools.count()


class Resumer(Callback):
    """A callback that makes a fit save, stop and resume exactly, under `resumer submit` or with a `run_dir`.

    With neither, it keeps no run. It then adds every rank's random state to Lightning's own `.ckpt` files, and
    fixes DDP's order of reduction. It serves both `lightning` and `pytorch_lightning`.

    Args:
        start_options: Passed on to `resumer.start`, unless the script has called that by itself.

    Example:
        Trainer(strategy="ddp", callbacks=[resumer.lightning.Resumer()]).fit(model, loader)
    """

    def __init__(self, **start_options: Any) -> None:
        self.run: Run | None = None
        """From the fit's `setup` on."""
        self._options = start_options
        self._driver: Driver | None = None
        self._loaded: list[Any] | None = None
        self._patches: contextlib.ExitStack = contextlib.ExitStack()
        for package in packages.imported():
            _join(package)

    def prepare_fit(self, trainer: Trainer) -> None:
        """Start or join the run. It is called ahead of every `setup` hook, before the loggers make their folders."""
        if not (runs.current() or ENV_ATTEMPT in os.environ or self._options.get("run_dir")):
            self._patches.callback(ddp.install(ddp.Wrappers(), fix=True, search=False))
            self._patches.callback(loader_workers.install(shield=False))
            return
        seeded = "PL_GLOBAL_SEED" in os.environ
        if not (runs.current() or seeded or ENV_ATTEMPT in os.environ) and trainer.is_global_zero:
            log.warning(
                "seed_everything was not called, so a random split of the data would change on a restart."
            )
        seed = int(os.environ["PL_GLOBAL_SEED"]) if seeded and self._options.get("reseed", True) else None
        self.run = runs.current() or runs.start(**{"seed": seed, "join_group": False, **self._options})
        if trainer.world_size != self.run.world_size:
            raise InputError(
                f"the job has {self.run.world_size} ranks, but the Trainer uses {trainer.world_size}.\n"
                'Give it strategy="ddp", and devices and num_nodes as in the job file.'
            )
        self._driver = Driver(self.run, "fit")
        keep_logger_folders(trainer, self._driver, next(_FITS))
        # Its handlers would end the fit on TERM with no save, or requeue the job behind the lead's back.
        vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Track the fit's state, restore it, and have each epoch take its batches through resumer's loop."""
        if self.run is None or self._driver is None:
            self._restore_random_state(trainer)
            return
        fit_loop = trainer.fit_loop
        driver = self._driver
        state = FitState(trainer, self, CsvRows(trainer, driver))
        self.run.track(model=pl_module, _lightning=state, **_numbered("optimizer", trainer.optimizers))
        owners = (*trainer.callbacks, trainer.datamodule)  # type: ignore[attr-defined]
        others = {type(owner).__name__: owner for owner in owners if owner is not None}
        schedulers = _numbered("scheduler", [config.scheduler for config in trainer.lr_scheduler_configs])
        driver.include({**others, **schedulers})
        if self.run.resumed:  # The run's own checkpoint takes the place of any ckpt_path.
            for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
                loop._restarting = False
                loop.reset_restart_stage()
        steps = (trainer.max_epochs or -1) * trainer.num_training_batches
        known = trainer.max_steps == -1 and 0 < steps < math.inf
        if not driver.begin(int(steps) if known else None):
            trainer.should_stop = True
            fit_loop.min_epochs = 0
            fit_loop.epoch_loop.min_steps = None
        elif not self.run.resumed:
            self._restore_random_state(trainer)

        def advance() -> None:
            fit_loop._data_fetcher = fetcher = Fetcher(fit_loop, driver)
            driver.begin_epoch(trainer.current_epoch, fetcher.source)
            type(fit_loop).advance(fit_loop)
            driver.end_epoch()
            state.waiting.clear()

        vars(fit_loop)["advance"] = advance

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if self._driver:
            loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
            self._driver.log({"loss": loss, **trainer._logger_connector.metrics["callback"]})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driver and not trainer.sanity_checking:
            self._driver.log(trainer.callback_metrics)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._driver:
            self._driver.finish(for_good=False)  # Lightning's restored counters say whether it is done.
            self._driver = None
            del vars(trainer.fit_loop)["advance"]

    # Lightning's own checkpoints

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own = _plain(randomness.states(randomness.OfProcess(pl_module.device).get()))
        checkpoint[_KEY] = wire.all_gather(own, pl_module.device) if trainer.world_size > 1 else [own]

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._loaded = checkpoint.get(_KEY) if trainer.state.fn == "fit" else None

    def _restore_random_state(self, trainer: Trainer) -> None:
        """Put back the generators from the `.ckpt` file that Lightning has loaded, if it had them."""
        states = self._loaded
        self._loaded = None
        if states is None:
            return
        if len(states) != trainer.world_size:
            log.warning(
                f"the checkpoint has the random state of {len(states)} ranks, not {trainer.world_size}."
            )
            return
        randomness.OfProcess(trainer.lightning_module.device).set(states[trainer.global_rank])
        epoch_loop: Any = trainer.fit_loop.epoch_loop

        def on_run_start(fetcher: Any) -> None:
            # Lightning began this epoch's data before the generators were back. Begin it where a fit does.
            del vars(epoch_loop)["on_run_start"]
            if not epoch_loop.batch_progress.current.ready and trainer.fit_loop.is_resuming:
                iter(fetcher)
            epoch_loop.on_run_start(fetcher)

        vars(epoch_loop)["on_run_start"] = on_run_start


@functools.cache
def _join(package: Any) -> None:
    """Make the callback one of this package's, as its Trainer demands, and watch for its fits."""
    if not issubclass(Resumer, package.Callback):
        Resumer.__bases__ += (package.Callback,)

    def prepare(trainer: Any) -> None:
        for callback in trainer.callbacks if trainer.state.fn == "fit" else ():
            if isinstance(callback, Resumer):
                callback.prepare_fit(trainer)

    packages.before_setup(package, prepare)


def _numbered(name: str, objects: list[Any]) -> dict[str, Any]:
    """Name them as in `optimizer`, `optimizer_1` and so on."""
    return {f"{name}_{number}" if number else name: value for number, value in enumerate(objects)}


def _plain(value: Any) -> Any:
    """Turn NumPy's arrays into lists, so that the checkpoint still loads with `weights_only`."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value
