"""The observers whose findings decide whether a run is called exact."""
