"""What torch and resumer do once in each process. A fork server does it ahead, for all of its ranks."""

import contextlib
import importlib
import sys
import types

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from resumer.cpython import frames, liveness
from resumer.snapshot import kinds
from resumer.snapshot.graph import ObjectGraph


def read_methods(module):
    """The walk reads the bytecode of resumer's own classes, to learn which attributes are resumer's."""
    for cls in vars(module).values():
        for member in vars(cls).values() if isinstance(cls, type) else ():
            if isinstance(member, types.FunctionType):
                liveness.names_used(member.__code__, "STORE_ATTR")


def make():
    """Make the late imports, and fill the caches of what is known about libraries' files and classes."""
    for name in ("filelock", "encodings.ascii", "encodings.unicode_escape", "torch.profiler._cupti_monitor"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    for module in list(sys.modules.values()):
        if type(module) is type(sys) and isinstance(vars(module).get("__file__"), str):
            frames.is_library_file(module.__file__)
            if module.__name__.startswith("resumer."):
                read_methods(module)
    for cls in (DistributedDataParallel, DistributedSampler, torch.nn.Linear, torch.nn.Sequential):
        kinds.of_class(cls)
    weight = torch.nn.Parameter(torch.zeros(1))
    ObjectGraph().add({"optimizer": torch.optim.SGD([weight]), "loader": DataLoader(TensorDataset(weight))})
