"""Decide with the other ranks when to save, and write the checkpoint."""
