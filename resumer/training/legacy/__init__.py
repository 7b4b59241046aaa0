"""What only the stored runs of older formats need.

`named_objects` restores a checkpoint that has no table of objects, which an import lacks too. `unrecorded` stands in
for the small records that an older checkpoint lacks, or keeps in another place.
"""
