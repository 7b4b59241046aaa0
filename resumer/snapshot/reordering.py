"""Store a large list that has only been shuffled as its items' first positions. The set-up builds the items again."""

from __future__ import annotations

from typing import Any

import numpy as np

from resumer.snapshot import digests
from resumer.snapshot.graph import Node


def _in_first_order(node: Node, items: list[Any]) -> tuple[Any, Any] | None:
    """Return the items in their order at the loop's entry, and where each is now. None if these are other items."""
    if node.ids is None or len(items) != len(node.ids):
        return None
    objects = np.fromiter(items, object, len(items))
    ids = np.frombuffer(objects.tobytes(), np.uintp)  # An array of objects holds their addresses.
    places = np.empty(len(items), np.intp)
    places[np.argsort(node.ids)] = np.argsort(ids)
    return (objects[places], places) if np.array_equal(ids[places], node.ids) else None


def positions(node: Node, items: list[Any]) -> Any:
    """Return the position that each item had at the loop's entry, or None if more than the order has changed."""
    matched = _in_first_order(node, items)
    if matched is None:
        return None
    first, places = matched
    if digests.of_items(first) != node.digest:
        return None
    found = np.empty(len(items), np.int32)
    found[places] = np.arange(len(items), dtype=np.int32)
    return found


def reordered(node: Node, saved: Any, digest: int) -> list[Any]:
    """Return the list's items in the saved order. `digest` is that of the list in the attempt that has saved it."""
    items = node.get()
    matched = _in_first_order(node, items)
    if matched is None or digest != node.digest:
        raise ValueError("only its order was saved, but the set-up has now built other items")
    in_order: list[Any] = matched[0][saved].tolist()
    return in_order
