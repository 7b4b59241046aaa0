"""The script's loops, and the calls that they make at each of their points."""
