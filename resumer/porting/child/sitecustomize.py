"""Python runs this in each program that the script starts while it is looked at. See `children.py`."""

import contextlib
import importlib.machinery
import os
import runpy
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
with contextlib.suppress(ImportError, SyntaxError):  # It may be another Python.
    from resumer.porting import children

    children.refuse_to_train()
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if hidden and hidden.origin:
    runpy.run_path(hidden.origin, run_name="sitecustomize")
