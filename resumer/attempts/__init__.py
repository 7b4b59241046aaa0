"""The life of an attempt in the records: how it ended, and what follows. Needs no supervisor."""
