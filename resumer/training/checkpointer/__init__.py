"""When to save, and how one rank captures, saves, selects and restores a checkpoint."""
