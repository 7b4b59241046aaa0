"""Turn the text that people type into values, and back. Parsers raise ValueError with the fix."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

STOP_SIGNALS = ("USR1", "USR2", "TERM")

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"


@dataclass(frozen=True)
class Every:
    """How often to save. With neither figure set, the interval is chosen from measurements."""

    seconds: float | None = None
    steps: int | None = None

    def __str__(self) -> str:
        if self.steps:
            return f"{self.steps} steps"
        if self.seconds is None:
            return "auto"
        return "never" if math.isinf(self.seconds) else show_duration(self.seconds)


@dataclass(frozen=True)
class Nodes:
    least: int = 1
    most: int = 1

    def __str__(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least}-{self.most}"


class Gpus(int):
    """A number of GPUs, and perhaps their type."""

    kind: str | None

    def __new__(cls, count: int, kind: str | None = None) -> Gpus:
        made = super().__new__(cls, count)
        made.kind = kind
        return made

    def __str__(self) -> str:
        return f"{self.kind}:{int(self)}" if self.kind else str(int(self))


def gpus(text: str) -> Gpus:
    match = re.fullmatch(r"(?:gpu:)?(?:([A-Za-z0-9][\w.+-]*):)?([^:]*)", text.strip())
    try:
        return Gpus(whole(match[2] if match else ""), match and match[1])
    except ValueError:
        raise ValueError(
            "expected a whole number, 0 or more, or a type and a number such as a100:2"
        ) from None


def word(text: str) -> str:
    if not text.strip():
        raise ValueError("expected some text")
    return text


def whole(text: str, least: int = 0) -> int:
    match = re.fullmatch(r"\+?([0-9]{1,12})(?:\.0+)?", text.strip().replace("_", ""))
    if not match or int(match[1]) < least:
        raise ValueError(f"expected a whole number, {least} or more")
    return int(match[1])


def positive(text: str) -> int:
    return whole(text, 1)


def switch(text: str) -> bool:
    spelled = text.strip().lower()
    if spelled not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return spelled in ("true", "yes", "on", "1")


def factor(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d{1,2})?", text.strip()) or float(text) <= 1:
        raise ValueError("expected a number above 1")
    return float(text)


def mirror(text: str) -> str:
    if "://" in text and not re.fullmatch(r"(s3|gs|az)://[^/@?#\s]+(/[^?#]*)?", text):
        raise ValueError("expected s3://bucket/prefix, gs://, az:// or a folder, with no password in it")
    return word(text).rstrip("/") or "/"


def port(text: str) -> str:
    if re.fullmatch(r".+:\d+", text):
        return text
    try:
        return str(switch(text)).lower()
    except ValueError:
        raise ValueError("expected true, false, or loops such as train.py:31") from None


def variable(text: str) -> str:
    name = text.removesuffix(",")
    if not all(re.fullmatch(r"[\w/-]+", part) for part in name.split(".")) or name == "step":
        raise ValueError(
            "expected a variable other than step, such as loss, or a dotted name such as self.best"
        )
    return name


def choice(text: str, *allowed: str) -> str:
    spelled = text.strip().lower().replace("-", "_")
    if spelled not in allowed:
        raise ValueError(f"expected one of {', '.join(allowed)}")
    return spelled


def duration(text: str) -> float:
    """Return the seconds in `90s`, `1h30m` or one of Slurm's spellings with a colon or a hyphen."""
    text = text.strip().lower()
    if re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text):
        parts = re.findall(rf"({_NUMBER})\s*([a-z]+)", text)
        if all(unit in _SECONDS for _, unit in parts):
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if re.fullmatch(r"[0-9]{1,6}-[0-9]{1,6}(:[0-9]{1,6}){0,2}", text):
        numbers = [int(part) for part in re.split("[-:]", text)]
        return float(sum(n * unit for n, unit in zip(numbers, (86400, 3600, 60, 1), strict=False)))
    if re.fullmatch(r"[0-9]{1,6}(:[0-9]{1,6}){1,2}", text):
        return float(sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":")))))
    raise ValueError("expected a duration with its unit, such as 90s, 10m, 4h or 4:00:00")


def positive_duration(text: str) -> float:
    seconds = duration(text)
    if seconds <= 0:
        raise ValueError("expected a duration longer than zero")
    return seconds


def time_limit(text: str) -> float:
    """Parse a time limit into seconds. As in Slurm, a bare number is minutes and zero is no limit."""
    text = text.strip().lower()
    if text in ("unlimited", "infinite"):
        return math.inf
    return (int(text) * 60.0 if re.fullmatch("[0-9]{1,9}", text) else duration(text)) or math.inf


def timeout(text: str) -> float | None:
    text = text.strip().lower()
    if text == "auto":
        return None
    return math.inf if text in ("off", "never", "false", "no") else positive_duration(text)


def every(text: str) -> Every:
    if match := re.fullmatch(r"([0-9_]+)\s*steps?", text.strip().lower()):
        return Every(steps=positive(match[1]))
    try:
        return Every(seconds=timeout(text))
    except ValueError:
        raise ValueError(
            "expected a duration such as 10m, a count such as 500 steps, auto or never"
        ) from None


def steps(text: str) -> int:
    return positive(re.sub(r"\s*steps?$", "", text.strip().lower()))


def size(text: str) -> int:
    """Return the bytes in `64G`, `64gb` or `1.5 TiB`. As in Slurm, units are powers of 1024 and none means M."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b|i)?)?", text.strip().lower())
    # A small bare number is far more often a forgotten G than a wish for a few megabytes.
    if not match or (not match[2] and 0 < float(match[1]) < 1024):
        raise ValueError("expected a size with its unit, such as 64G or 500M")
    return math.ceil(float(match[1]) * (1024 << 10 * "kmgt".index(match[2] or "m")))


def nodes(text: str) -> Nodes:
    least, dash, most = text.partition("-")
    try:
        return Nodes(positive(least), whole(most if dash else least, positive(least)))
    except ValueError:
        raise ValueError("expected a number of nodes, 1 or more, or a range such as 1-3") from None


def stop_signal(text: str) -> str:
    name = text.strip().upper().removeprefix("SIG")
    if name not in STOP_SIGNALS:
        raise ValueError(f"expected one of {', '.join(STOP_SIGNALS)}")
    return name


def best(text: str) -> str:
    match = re.fullmatch(r"(min|max)\s+(\S.*)", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError("expected min or max and the name of a logged value, such as min val_loss")
    return f"{match[1].lower()} {match[2]}"


def show_duration(seconds: float) -> str:
    if math.isinf(seconds):
        return "off"
    hours, rest = divmod(seconds, 3600)
    minutes, rest = divmod(rest, 60)
    parts = zip((hours, minutes, rest), "hms", strict=True)
    return "".join(f"{n:.6f}".rstrip("0").rstrip(".") + unit for n, unit in parts if n) or "0s"


def show_time_limit(seconds: float) -> str:
    if math.isinf(seconds):
        return "unlimited"
    minutes, rest = divmod(math.ceil(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def show_size(count: int) -> str:
    kilobytes = math.ceil(count / 1024)
    power = next(p for p in (3, 2, 1, 0) if kilobytes % 1024**p == 0)
    return f"{kilobytes // 1024**power}{'KMGT'[power]}"
