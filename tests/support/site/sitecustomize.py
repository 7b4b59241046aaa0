"""For every Python that the tests start. Half of a short rank's life would go on taking torch apart at exit."""

import atexit
import functools
import gc
import os
import sys
import weakref


@atexit.register
def spare_torchs_modules():
    if "triton" in sys.modules:  # It would list what is left as leaked.
        return
    gc.freeze()
    if "torch" in sys.modules and "ctypes" in sys.modules:
        ctypes, names = sys.modules["ctypes"], ("torch.", "sympy", "transformers", "lightning")
        ctypes.pythonapi.Py_IncRef(
            ctypes.py_object([sys.modules.pop(n) for n in list(sys.modules) if n.startswith(names)])
        )


def _spare_torchs_operators(self, owner, function, /, *args, _plain=weakref.finalize.__init__, **keywords):
    _plain(self, owner, function, *args, **keywords)
    self.atexit = getattr(function, "__name__", "") != "_del_library"


weakref.finalize.__init__ = _spare_torchs_operators

forks_ranks = "resumer.supervisor.agent" in sys.orig_argv
if forks_ranks or "warm_torch" in sys.orig_argv or "multiprocessing.forkserver" in sys.orig_argv[-1]:
    # A fork server's imports are quicker with few collections. Every rank has Python's own threshold.
    os.register_at_fork(after_in_child=functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(1_000_000)
if forks_ranks and "TEST_WARM_TORCH" in os.environ:
    import warm_torch

    warm_torch.hand_over()
if os.environ.get("MOCK_CUDA") and (forks_ranks or "LOCAL_RANK" in os.environ):
    import mock_cuda

    mock_cuda.install()

if "TEST_CACHE_SECONDS" in os.environ:
    from resumer.rundir import files

    files.CACHE_SECONDS = float(os.environ["TEST_CACHE_SECONDS"])
if "TEST_ATTACH_SECONDS" in os.environ and "resumer.supervisor" in sys.orig_argv:
    from resumer.supervisor.attach import script

    script.ATTACH_SECONDS = float(os.environ["TEST_ATTACH_SECONDS"])
