"""For every Python that the tests start. A quarter of a rank's life goes on collecting torch's own objects."""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
