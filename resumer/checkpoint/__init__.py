"""The checkpoint format: manifest, write, commit, check, read and prune."""
