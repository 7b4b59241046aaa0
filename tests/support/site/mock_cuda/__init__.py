"""Real `cuda:N` tensors in a CPU build of torch. Their bytes are host memory, and CPU kernels do the work.

It shows wrong devices, contexts on the wrong GPU, lost generators and copies that nobody waits for. It cannot show
races between kernels, NCCL's order of addition, or speed. MOCK_CUDA is the number of GPUs.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path


def library():
    """Compiled once for each version of torch."""
    source = Path(__file__).with_name("hooks.cpp")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()[:12]
    if not (built := Path(sys.prefix, f"mock-cuda-{key}.so")).exists():
        draft = built.with_suffix(f".{os.getpid()}")
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        command = [
            "g++",
            "-std=c++20",
            "-shared",
            "-fPIC",
            f"-I{torch}/include",
            source,
            *linking,
            "-o",
            draft,
        ]
        subprocess.run(command, check=True)
        draft.rename(built)
    return built


def install():
    ctypes.CDLL(library())
    from mock_cuda import collectives, kernels, runtime

    for part in (runtime, kernels, collectives):
        part.install()
