"""Evidence of whether a resumed run is exact: the audit, the proof, and the traces of `resumer verify`."""
