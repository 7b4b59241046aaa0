"""Bytecode differs in every version of Python."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.project import ROOT
from tests.support.ranks import SCRIPTS


def find(version):
    folders = [*Path.home().glob(f".pyenv/versions/{version}.*/bin"), *os.get_exec_path()]
    folders.append(f"/var/tmp/resumer-python-{version}/bin")  # from scripts/install-tools
    found = (Path(folder, f"python{version}") for folder in folders if "shims" not in str(folder))
    return next((path for path in found if path.exists()), None)


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14"])
def test_liveness_rebinding_and_exits(version):
    if (python := find(version)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Python {version} is not installed")
    subprocess.run([python, "-B", SCRIPTS / "bytecode.py"], env={"PYTHONPATH": str(ROOT)}, check=True)
