"""Run a few lines as a training script, on real ranks."""

import textwrap

from tests.support import ranks

PREAMBLE = """\
import os, signal, sys, random, json
import numpy as np, torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
import resumer
HERE = os.path.dirname(__file__)
def stop():
    os.kill(os.getpid(), signal.SIGUSR1)
"""


def write(folder, text):
    (script := folder / "script.py").write_text(PREAMBLE + textwrap.dedent(text))
    return script


def run(folder, text, count=1, *, expect=0, **how):
    """The run directory is `folder/runs/script`."""
    result = ranks.launch(write(folder, text), count, **how)
    assert expect is None or set(result.codes) == {expect}, result
    return result


def twice(folder, text, count=1):
    """A script that stops once, and then runs to its end."""
    return run(folder, text, count, expect=ranks.STOPPED), run(folder, text, count)
