"""The old name, until its users are changed."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("resumer.cli.doctor")
