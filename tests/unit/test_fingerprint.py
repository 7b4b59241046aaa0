"""The Triton kernel for fingerprints, with no GPU: in Triton's interpreter, and compiled for an H100."""

import os
import subprocess
import sys

import pytest

INTERPRETED = """
import torch
from resumer.device import fingerprint
raw = {str(size): torch.randint(256, [size + 3], dtype=torch.uint8)[size % 4 :] for size in (0, 9, 8192, 70001)}
assert fingerprint.in_one_launch(raw) == fingerprint.reference(raw)
assert fingerprint.has_kernel(torch.device("cpu"))
"""
COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from resumer.device.triton_rows import _kernel
signature = {"addresses": "*i64", "constants": "*i64", "sums": "*i64", "WORDS": "constexpr"}
source = triton.compiler.ASTSource(_kernel, signature, {"WORDS": 1024})
assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


@pytest.mark.long
def test_it_gives_the_references_results_and_compiles(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", f"--target={tmp_path}", "triton"],
        check=True,
    )
    env = {**os.environ, "PYTHONPATH": str(tmp_path), "TRITON_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", INTERPRETED], env={**env, "TRITON_INTERPRET": "1"}, check=True)
    subprocess.run([sys.executable, "-c", COMPILED], env=env, check=True)
