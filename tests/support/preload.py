"""Imported once by the fork server that test ranks come from."""

import contextlib
import gc
import importlib
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # A process that has started CUDA cannot be forked.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Or each rank would try every instruction set in a new Python.
if os.environ.get("MOCK_CUDA"):
    importlib.import_module("mock_cuda").install()

MODULES = [
    "torch._dynamo",
    "resumer.training.start",
    "torchdata.stateful_dataloader",
    "torch.distributed.optim",
]
for name in MODULES:
    with contextlib.suppress(ImportError):  # The core's tests need no framework.
        importlib.import_module(name)

importlib.import_module("tests.support.first_use").make()
gc.freeze()  # Or each rank would copy every page that a look at its objects touches.
