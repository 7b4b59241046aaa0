"""Find what a script's loop has changed in its objects, write that as a table, and put it back.

The state of a script is whatever has changed since its loop was entered. Set-up runs again in every attempt, so an
object that exists at the loop's entry can be found again by its path from the script's variables. A checkpoint holds
what has changed in those objects, and newer objects by value. A restore writes the changes back in place, so every
other reference to an object stays good.

Start with `graph.py`, which walks the objects, and `baseline.py`, which tells what has changed in them. `entries.py`
stores and applies those changes, through `writer.py` and `reader.py`. `kinds.py` decides how each class is treated.
"""
