"""Find the compiler's native libraries for a CPU, which torch's own cache artifacts leave out.

This only saves time. With a torch that has changed a private name, the compiler does that part of its work again.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from pathlib import Path

from resumer.patches import base

_ISA = "torch._inductor.cpu_vec_isa"


def cache_folder() -> Path:
    return Path(importlib.import_module("torch._inductor.runtime.runtime_utils").cache_dir())


def has_new_artifacts() -> bool:
    manager = getattr(sys.modules.get("torch.compiler._cache"), "CacheArtifactManager", None)
    return bool(getattr(manager, "need_serialize", bool)())


def has_built_for_cpu() -> bool:
    """Return whether the compiler has looked for the processor's vector instructions, and its probes loaded."""
    look = getattr(sys.modules.get(_ISA), "valid_vec_isa_list", None)
    return bool(look and hasattr(look, "cache_info") and look.cache_info().currsize and look())


def libraries(since: float) -> list[Path]:
    """Return those that this process has loaded, and those built since then. Other projects share the folder."""
    loaded = Path("/proc/self/maps").read_text(errors="replace")
    paths = cache_folder().glob("??/*.so")
    return [path for path in paths if os.path.realpath(path) in loaded or path.stat().st_mtime >= since]


def skip_preparations() -> base.Undo:
    """Skip work that is needless for libraries which this kind of machine has built and loaded before.

    The compiler would load each probe in a new Python, and precompile a header that no build is going to use.
    """
    patches = contextlib.ExitStack()
    instruction_set = importlib.import_module(_ISA).VecISA
    codecache = importlib.import_module("torch._inductor.codecache")
    for owner, name, arguments, replacement in (
        (instruction_set, "_probe_load", "self, output_path, ...", lambda *_, **__: True),
        (codecache, "_precompile_header", "header, hashable_cmd_line, ...", lambda *_, **__: None),
    ):
        if hasattr(owner, name) and base.accepts(getattr(owner, name), arguments):
            patches.callback(base.replace(owner, name, replacement))
    return patches.close
