"""Parse the command line and print the answers. The work itself is done in `resumer.control`.

Start with `main.py`, which has all the options and says which file has each command. Only that file is imported, so
commands that share one should need the same slow imports.
"""
