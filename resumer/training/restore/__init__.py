"""Choose a checkpoint, read it, and put its state back."""
