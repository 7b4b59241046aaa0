"""All that runs in a rank: the `run` object, its loops, and the saving and restoring of its state.

`start` is what the script calls, `attempt` meets the other ranks, `bootstrap` builds every part, and `run` is what the
script gets. To follow a stop, read `loop/loop.py` and then `save/checkpointer.py`. To follow a restore, read
`restore/select.py` and then `restore/restorer.py`. pyproject.toml lists the layers.
"""
