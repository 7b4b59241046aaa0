"""Run torchrun on each node, watch it, and act on how an attempt ends.

Start with `lead.py`: a job has one lead, which starts a supervisor on each node (`node.py`). During an attempt the
lead follows `monitor.py`, and each supervisor `supervision.py`. torchrun starts `rank.py`, which runs the user's
script. Queued jobs name this package and its modules `node`, `agent`, `rank` and `evaluation`, so those names must
not change.
"""
