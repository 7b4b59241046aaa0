"""`resumer init`: a job file and a script that run as they are."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import resumer
from resumer.errors import InputError


def templates() -> Path:
    """Inside the package when it is installed, beside it in a checkout."""
    package = Path(resumer.__file__).parent
    return package / "templates" if (package / "templates").is_dir() else package.parent / "templates"


def init(folder: Path) -> list[Path]:
    targets = [folder / name for name in ("job.yaml", "train.py")]
    if taken := [str(target) for target in targets if os.path.lexists(target)]:
        raise InputError(
            f"{' and '.join(taken)} would be overwritten. Name another folder: resumer init FOLDER"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for target in targets:
        shutil.copyfile(templates() / target.name, target)
    return targets
