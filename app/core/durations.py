"""Durations as people write them: `500ms`, `90s`, `1h30m`, `3d`."""

import re
from datetime import timedelta

FORMS = "write a number and a unit, such as 500ms, 90s, 1h30m or 3d"

_MILLISECONDS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_PATTERN = re.compile("".join(f"(?:([0-9]{{1,15}}){unit})?" for unit in _MILLISECONDS))
_LONGEST = 36_525 * _MILLISECONDS["d"]


def parse_duration(text: object, forms: str = FORMS) -> timedelta:
    match = _PATTERN.fullmatch(text) if isinstance(text, str) else None
    counts = match.groups("0") if match else ()
    total = sum(int(n) * unit for n, unit in zip(counts, _MILLISECONDS.values(), strict=False))
    if not 0 < total <= _LONGEST:
        raise ValueError(f"{text!r} is not a duration between 1ms and 100 years: {forms}")
    return timedelta(milliseconds=total)


def format_duration(span: timedelta) -> str:
    """Exact: `parse_duration` reads it back."""
    rest, text = span // timedelta(milliseconds=1), ""
    for name, unit in _MILLISECONDS.items():
        count, rest = divmod(rest, unit)
        text += f"{count}{name}" if count else ""
    return text or "0s"


def roughly(span: timedelta) -> str:
    """For sentences: `20 s`, `5 min`, `2 h`, `3 d`."""
    seconds = abs(span.total_seconds())
    for name, unit, start in (("d", 86_400, 47.5 * 3600), ("h", 3600, 90 * 60), ("min", 60, 90)):
        if seconds >= start or (seconds >= unit * 0.99 and abs(seconds / unit - 1) < 0.02):
            return f"{round(seconds / unit)} {name}"
    return f"{round(seconds)} s"
