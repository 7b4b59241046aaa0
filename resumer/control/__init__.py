"""Find, start, stop and copy runs for the commands, without parsing or printing.

Start with `submit.py`, which starts a run, and `status.py`, which tells its state. A running job is never called
directly: `requests.py` leaves a record in the run directory, and the lead reads it.
"""
