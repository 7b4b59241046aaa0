"""What only the stored runs of older formats need. A new run gets nothing from here.

`named_objects` restores a checkpoint that has no table of objects. `unrecorded` stands in for the small records
that an older checkpoint lacks, or keeps in another place.
"""
