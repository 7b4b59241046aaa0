"""Run torchrun on each node, watch it, and act on how an attempt ends.

Start with `lead.py`: a job has one lead, which starts a supervisor on each node (`node.py`). The lead makes
sense of their messages in `monitor.py`. A supervisor starts `torchrun.py`, and that starts `rank.py`, which runs the
user's script. Queued jobs name this package and its modules `node`, `agent`, `rank` and `evaluation`, so those names
must not change.
"""
