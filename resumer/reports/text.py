"""Plain text for a terminal: tables, amounts, and the printing of users' text, which is made safe first."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Sequence

_BARS = "▁▂▃▄▅▆▇█"


def printable(text: str, *, lines: bool = False) -> str:
    """Escape control characters: a name or an error must not be able to move the cursor."""
    pattern = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]" if lines else r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Lay out a table. Columns that are empty in every row are left out."""
    cells = [["" if cell is None else printable(str(cell)) for cell in row] for row in (header, *rows)]
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True))
    return "\n".join(lines)


def span(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "no limit"
    whole = max(0, round(seconds))
    for large, small, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{names[0]}" + (f"{rest:02}{names[1]}" if rest else "")
    return f"{whole}s"


def size(count: float) -> str:
    power = next((p for p in (4, 3, 2, 1) if count >= 1000**p), 0)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def sparkline(points: Sequence[float], width: int = 20) -> str:
    points = [point for point in points if abs(point) < 1e300][-width:]
    if len(points) < 2:
        return ""
    low = min(points)
    high = max(points)
    return "".join(_BARS[round((point - low) / (high - low or 1) * (len(_BARS) - 1))] for point in points)


def say(text: str) -> None:
    print(printable(text, lines=True))


def aside(text: str) -> None:
    """Print to stderr, so that stdout stays fit for a program to read."""
    print(printable(text, lines=True), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=vars))
