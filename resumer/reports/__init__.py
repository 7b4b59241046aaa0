"""Turn runs into tables, pages and metrics.

Start with `status.py`, for `resumer status`. `timeline.py` accounts for a run's time, and shows it as HTML.
`prometheus.py` gives it as metrics.
"""
