"""Read and change what Python has no interface for: frames, bytecode, and the insides of some built-in objects.

All code that depends on the interpreter's version is here, and `self_test.py` checks it at start-up. Start with
`frames.py`, which finds the script's frames, and `liveness.py`, which tells which variables they still need.
"""
