"""What a checkpoint's bytes mean. Nothing here decides when to save or what to keep."""
