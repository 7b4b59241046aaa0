"""What a site sets for all jobs, beside their defaults."""

from __future__ import annotations

from resumer.job import document, layers, values


def seconds_between_queries(otherwise: float) -> float:
    """Return how often a process that keeps watching may ask Slurm. The site's file can only make that rarer."""
    seconds = otherwise
    for file in layers.config_files():
        node = document.read(file).get(layers.ASK_SLURM_EVERY)
        if node is None:
            continue
        try:
            seconds = max(seconds, values.positive_duration(str(node.value)))
        except ValueError as error:
            raise node.error(layers.ASK_SLURM_EVERY, f"{error}.") from None
    return seconds
