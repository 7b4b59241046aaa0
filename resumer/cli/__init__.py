"""Parse the command line, and carry out each command. The work that commands share is in `resumer.control`.

Start with `main.py`, which has the options, and says which file has each command. Only the command's own file is
imported, so commands that share one should need the same slow imports.
"""
