"""The old names, until their users are changed."""

from resumer.ipc.processes import Place, is_launched, is_task
from resumer.ipc.processes import own_place as current

__all__ = ["Place", "current", "is_launched", "is_task"]
