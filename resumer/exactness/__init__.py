"""Collect the evidence of whether a resumed run is exact.

`inputs.py` notes what a run is given from outside, so that a change can be told. For `resumer verify`, start with
`trace.py`, which says what the ranks record. `compare.py` finds the first difference between two such traces.
"""
