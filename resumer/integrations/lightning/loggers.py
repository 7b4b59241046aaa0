"""Carry Lightning's loggers over several attempts: one folder, and each row of a CSV file once."""

from __future__ import annotations

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

from resumer.integrations.driver import Driver
from resumer.integrations.lightning import packages
from resumer.patches import base
from resumer.rundir import files

VERSIONS = "lightning-loggers.json"
"""In the run directory: the version that each logger of each fit chose in the first attempt."""


def keep_logger_folders(trainer: Any, driver: Driver, fit: int) -> None:
    """Give each logger the folder that it had in the first attempt, since ModelCheckpoint keeps its best by that.

    Call it before the loggers have made their folders. Collective.
    """
    loggers = {
        f"{fit} {number}": logger
        for number, logger in enumerate(trainer.loggers)
        if hasattr(logger, "_version")
    }
    path = driver.run.dir / VERSIONS

    def choose() -> tuple[dict[str, Any], bool]:
        known = files.read_json(path) or {}
        versions = {key: logger.version for key, logger in loggers.items() if key not in known}
        versions |= {key: known[key] for key in loggers if key in known}
        if not versions.keys() <= known.keys():
            files.replace(path, json.dumps(known | versions))
        return versions, bool(versions.keys() & known.keys()) or driver.run.resumed

    csv_logs = packages.of(trainer).loggers.csv_logs
    versions, again = driver.group.on_first(choose)
    for key, logger in loggers.items():
        if logger._version != versions[key]:
            logger._version = versions[key]
            logger._experiment = None
        if isinstance(logger, csv_logs.CSVLogger) and driver.run.resumed and trainer.is_global_zero:
            _open_without_deleting(logger, csv_logs.ExperimentWriter)
    for callback in trainer.callbacks if again else ():
        # LightningCLI refuses to find the file that it wrote before.
        if hasattr(callback, "config_filename"):
            callback.overwrite = True


def _open_without_deleting(logger: Any, writer_class: type) -> None:
    undo = base.replace(writer_class, "_check_log_dir_exists", lambda _: None)
    try:
        writer = logger.experiment
    finally:
        undo()
    writer.metrics_keys = _read_csv(writer)[0]


def _read_csv(writer: Any) -> tuple[list[str], list[dict[str, str]]]:
    if not os.path.isfile(writer.metrics_file_path):
        return [], []
    with open(writer.metrics_file_path, newline="") as file:
        reader = csv.DictReader(file)
        return list(reader.fieldnames or []), list(reader)


class CsvRows:
    """Saves how far each CSV file has got, and cuts it back to that. Only rank 0 has any."""

    def __init__(self, trainer: Any, driver: Driver) -> None:
        self._driver = driver
        self._writers = [
            logger.experiment
            for logger in trainer.loggers
            if isinstance(logger, packages.of(trainer).loggers.CSVLogger) and trainer.is_global_zero
        ]

    def state_dict(self) -> dict[int, Any]:
        state = {}
        for number, writer in enumerate(self._writers):
            writer.save()
            if os.path.isfile(writer.metrics_file_path):
                with open(writer.metrics_file_path, newline="") as file:
                    state[number] = (list(writer.metrics_keys), sum(1 for _ in csv.reader(file)) - 1)
        return state

    def load_state_dict(self, state: dict[int, Any]) -> None:
        loop = self._driver.loop
        if loop.saved and loop.position.loop < loop.saved.loop:
            return  # This is the end of an earlier fit, and a later one may have added to the file.
        for number, writer in enumerate(self._writers):
            keys, count = state.get(number, ([], 0))
            rows = _read_csv(writer)[1][:count]
            writer.metrics = []
            writer.metrics_keys = list(keys)
            if not rows:
                Path(writer.metrics_file_path).unlink(missing_ok=True)
                continue
            text = io.StringIO()
            table = csv.DictWriter(text, keys, extrasaction="ignore")
            table.writeheader()
            table.writerows(rows)
            files.replace(Path(writer.metrics_file_path), text.getvalue())
