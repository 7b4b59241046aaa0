"""For the fork server of the ranks that use DeepSpeed. `scripts/test` installs it where no other rank finds it."""

import importlib
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
sys.path.append(f"{sys.prefix}/apart/site-packages")
importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = (
    False  # It spares a compile.
)
for name in (
    "deepspeed.module_inject",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "torch.utils.cpp_extension",
):
    importlib.import_module(name)
