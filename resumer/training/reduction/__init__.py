"""Gradient sums whose order does not depend on the number of processes."""
