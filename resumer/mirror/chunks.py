"""The old names, until their users are changed."""

from resumer.mirror.contents import CHUNK_BYTES, THREADS, Chunks, Digests

__all__ = ["CHUNK_BYTES", "THREADS", "Chunks", "Digests"]
