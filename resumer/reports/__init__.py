"""Turn runs into tables, pages and metrics.

Start with `status.py`, for `resumer status`. `timeline.py` accounts for a run's time, which `page.py` shows as HTML
and `prometheus.py` as metrics.
"""
