"""Implement `port`: find a program's training loops by watching it, and hand them to resumer as they are imported.

Start with `port.py`, which runs in each rank. `watch.py` notes where the program steps, `choose.py` picks the loops
from that, and `held.py` compiles their files with the edit of `edit.py`. No file is changed. The edit calls
`resumer/ported.py`. Nothing here imports torch before the program does.
"""
