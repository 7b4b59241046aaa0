"""Keep a second copy of a run, in object storage or another folder.

Start with `sender.py`, which sends a run there, and `pull.py`, which rebuilds one from it. A mirror holds:

    owners/TERM.json           who may write. Each is created once, and the highest term holds.
    chunks/DIGEST              up to 16 MiB of some file, named by its content
    commits/TERM-STEP.json     one checkpoint: its files, the code and the records, each as a list of chunks

Chunks go first, and the commit last, as a create-only write. Removal is the same in reverse. Each chunk is one request,
so an upload that is cut off leaves no parts behind, and goes on where it was. What has not changed is sent once.

An owner may go on from an older checkpoint. The commits beyond that one are then left behind: they are no part of the
run as it goes on, and may be the only copy of what it once was, so nothing removes them.
"""
