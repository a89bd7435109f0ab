"""Parse and format durations as people write them."""

import math
import numbers
import re
from datetime import timedelta

_SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*")
_CLOCK = re.compile(r"(?:(\d+) days?, )?(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)")
_MAX_DURATION_S = timedelta(days=36500).total_seconds()


def _from_text(text: str) -> float | None:
    """Return the seconds in text such as `90`, `1:30:00` or `1h30m`, or None if it is invalid."""
    if re.fullmatch(rf"[-+]?{_NUMBER}(?:e[-+]?\d+)?", text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    parts = _PART.findall(text)
    if parts and not _PART.sub("", text) and all(unit in _SECONDS_PER_UNIT for _, unit in parts):
        return sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
    return None


def parse_duration(name: str, value: object, *, allow_zero: bool = False) -> timedelta:
    """Convert seconds, a timedelta or text to a timedelta. Errors name the setting `name`."""
    seconds: float | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _from_text(value.strip().lower())
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = int(value) if isinstance(value, numbers.Integral) else float(value)
    if seconds is None or (isinstance(seconds, float) and math.isnan(seconds)):
        raise ValueError(
            f"safe-dist: {name}={value!r} is not a duration; "
            "give seconds, a timedelta, or text such as '90s', '10 min', '1h30m' or '1:30:00'"
        )
    if seconds < 0 or (seconds < 0.001 and not allow_zero):
        raise ValueError(f"safe-dist: {name}={value!r} must be longer than zero")
    if seconds > _MAX_DURATION_S:
        raise ValueError(f"safe-dist: {name}={value!r} is too long; the most is '36500d'")
    return timedelta(seconds=seconds)


def spell(seconds: float) -> str:
    """Format seconds for a report, such as `0.25s` or `1h30m`."""
    if seconds < 10:
        return f"{round(seconds, 1 if seconds >= 1 else 2):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m"), (rest, "s"))
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount)
