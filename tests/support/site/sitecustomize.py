"""For every Python that the tests start. A quarter of a rank's life goes on collecting torch's own objects."""

import atexit
import gc
import os
import sys

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)

forks_ranks = "resumer.supervisor.agent" in sys.orig_argv
if os.environ.get("MOCK_CUDA") and (forks_ranks or "LOCAL_RANK" in os.environ):
    import mock_cuda

    mock_cuda.install()

if "TEST_CACHE_SECONDS" in os.environ:
    from resumer.rundir import files

    files.CACHE_SECONDS = float(os.environ["TEST_CACHE_SECONDS"])
