"""How far the run's logged values had got."""

from __future__ import annotations

from resumer.training.base.component import Capture
from resumer.training.base.saved import SavedState
from resumer.training.records.metrics import Metrics, Spikes

METRICS = ".metrics"
SPIKES = ".spikes"


class LoggedValues:
    """Implements `Component`. Only rank 0 has any."""

    def __init__(self, metrics: Metrics, spikes: Spikes) -> None:
        self._metrics = metrics
        self._spikes = spikes

    def collect(self, capture: Capture) -> None:
        if 0 in capture.own:
            capture.own[0].add(METRICS, self._metrics.get())
            capture.own[0].add(SPIKES, self._spikes.get())

    def restore(self, saved: SavedState) -> None:
        if saved.loader.group.rank == 0 and (metrics := saved.get(METRICS)):
            self._metrics.set(metrics)
            self._spikes.set(saved.get(SPIKES))
