"""Writes what a rank tells the outside: its log, its progress, its findings on exactness, and metrics.jsonl.

Start with `reporter.py`. The rest of training calls the `Reporter`, which passes everything to rank 0 and from there
to the run's directory. No step waits for those writes.
"""
