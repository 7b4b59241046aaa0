"""Store a large list that has only been shuffled as its items' first positions. The set-up builds the items again."""

from __future__ import annotations

from typing import Any

import numpy as np

from resumer.snapshot import digests
from resumer.snapshot.graph import Node, ids_of


def _matched(node: Node, items: list[Any]) -> tuple[Any, Any] | None:
    """Return where each item was at the loop's entry, and where it is now. None if these are other items."""
    if node.ids is None or len(items) != len(node.ids):
        return None
    ids = ids_of(items)
    then = np.argsort(node.ids)
    now = np.argsort(ids)
    return (then, now) if np.array_equal(node.ids[then], ids[now]) else None


def _in_first_order(items: list[Any], then: Any, now: Any) -> Any:
    first = np.empty(len(items), object)
    first[then] = np.fromiter(items, object, len(items))[now]
    return first


def positions(node: Node, items: list[Any]) -> Any:
    """Return the position that each item had at the loop's entry, or None if more than the order has changed."""
    matched = _matched(node, items)
    if matched is None or digests.of_items(_in_first_order(items, *matched)) != node.digest:
        return None
    then, now = matched
    found = np.empty(len(items), np.int32)
    found[now] = then
    return found


def reordered(node: Node, saved: Any, digest: int) -> list[Any]:
    """Return the list's items in the saved order. `digest` is that of the list in the attempt that has saved it."""
    items = node.get()
    matched = _matched(node, items)
    if matched is None or digest != node.digest:
        raise ValueError("only its order was saved, but the set-up has now built other items")
    in_order: list[Any] = _in_first_order(items, *matched)[saved].tolist()
    return in_order
