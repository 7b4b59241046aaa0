"""The script's loops, and the calls that they make at each of their points.

Start at `loop`, which keeps the position and calls the restorer and the checkpointer. `iterators` has the objects that
the script's `for` statements hold.
"""
