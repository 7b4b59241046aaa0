"""`python -m resumer.supervisor.agent RANKS torch.distributed.run ...`: torchrun, with torch imported once per node.

The ranks are forked right after that import, when the process has no other thread and has not touched CUDA.
"""

from __future__ import annotations

import gc
import json
import os
import runpy
import sys

from resumer.patches import forked_ranks
from resumer.supervisor import rank


def main(count: int) -> int:
    import torch

    gc.freeze()  # Or the first collection in each rank would copy most of the pages that they share.
    waiting: list[forked_ranks.Waiting] = []
    for _ in range(count):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            for descriptor in (writing, *(each.pipe for each in waiting)):
                os.close(descriptor)
            os.setsid()
            # A new process would have drawn seeds of its own. `random` does so after a fork by itself.
            torch.default_generator.seed()
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()
            return _become_rank(reading)
        os.close(reading)
        waiting.append(forked_ranks.Waiting(pid, writing))
    forked_ranks.install(waiting)
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    return 0


def _become_rank(pipe: int) -> int:
    with open(pipe) as file:
        if not (text := file.read()):  # The agent has ended.
            return 1
    os.environ.update(json.loads(text))
    return rank.main()


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
