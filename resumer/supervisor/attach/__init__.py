"""Run a user's own shell script, and attach to the Python processes in it that train.

Start with `script.py`, where the lead runs the script. Each Python process in it passes through `hook.py`. The first
attempt is a look, in which all of them are watched (`candidate.py`). The one that steps is the run's *program*. From
then on its processes are ranks, each under a `keeper.py`. A node's supervisor follows them in `ranks.py`.
"""
