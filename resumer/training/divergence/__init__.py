"""Notices that a run has diverged, before any checkpoint holds that. The next attempt then replays the steps.

Start with `watch.py`, which looks for the signs, ends the attempt, and judges the replay or skips the step.
`weights.py` is its check that the weights are finite.
"""
