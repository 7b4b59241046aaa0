"""Parse the command line and print the answers. The work itself is done in `resumer.control`.

Start with `main.py`, which says which file has each command, and `options.py`. Only the command's own file is
imported, so commands that share one should need the same slow imports.
"""
