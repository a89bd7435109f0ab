"""Parse keywords, environment variables and config keys into `Settings`."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TypedDict

from safe_dist._log import DEBUG_VARIABLE, YES
from safe_dist._model.codes import CODES
from safe_dist._model.durations import parse_duration
from safe_dist._model.finding import WARNINGS

_PREFIX = "SAFE_DIST_"
TAP_VARIABLE = "SAFE_DIST_TAP"
_NO = ("0", "false", "no", "n", "off")


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a hint for a misspelt word: the closest choice, or else all of them."""
    known = list(choices)
    close = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"


def _choice(choices: tuple[str, ...], name: str, value: object) -> str:
    word = str(value).strip().lower()
    if word not in choices:
        raise ValueError(f"safe-dist: {name}={value!r} is not valid; {nearest(word, choices)}")
    return word


def _switch(name: str, value: object) -> bool:
    return _choice(YES + _NO, name, value) in YES


def _duration_or_off(name: str, value: object) -> timedelta | None:
    """Parse a duration, or return None for a value that turns the setting off.

    YAML reads `off` as False, and Accelerate's launcher hands on None as text.
    """
    off = str(value).strip().lower() in (*_NO, "none")
    return None if off else parse_duration(name, value)


def _folder(name: str, value: object) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise ValueError(f"safe-dist: {name}={value!r} is not the path of a folder")
    return os.path.expanduser(path)


def _warning_codes(name: str, value: object) -> frozenset[str]:
    items = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(
            f"safe-dist: {name}={value!r} is not a list of codes; choose from {', '.join(WARNINGS)}"
        )
    # A variable often holds a list as Python or YAML would write it.
    codes = re.findall(r"""[^\s,;'"()\[\]{}]+""", " ".join(map(str, items)).lower())
    for code in codes:
        if code not in WARNINGS:
            problem = "is not a warning, so it stays on" if code in CODES else "is not a code"
            hint = (
                f"choose from {', '.join(WARNINGS)}" if code in CODES else nearest(code, WARNINGS)
            )
            raise ValueError(f"safe-dist: {name}={value!r}: {code!r} {problem}; {hint}")
    return frozenset(codes)


_PARSERS: dict[str, Callable[[str, object], object]] = {
    "timeout": parse_duration,
    "section_timeout": parse_duration,
    "max_wait": parse_duration,
    "warn_after": parse_duration,
    "on_error": partial(_choice, ("stop", "raise", "warn")),
    "grace": partial(parse_duration, allow_zero=True),
    "strict": _switch,
    "check_finite": _switch,
    "keep_trace": _switch,
    "report_dir": _folder,
    "max_idle": _duration_or_off,
    "ignore": _warning_codes,
    "rescue": _switch,
}
NAMES = tuple(_PARSERS)

Duration = timedelta | float | str


class KeywordsButTimeout(TypedDict, total=False):
    """The keywords that `init` takes besides torch's arguments, which include `timeout`."""

    section_timeout: Duration | None
    max_wait: Duration | None
    warn_after: Duration | None
    on_error: str | None
    grace: Duration | None
    strict: bool | int | str | None
    check_finite: bool | int | str | None
    keep_trace: bool | int | str | None
    report_dir: str | os.PathLike[str] | None
    max_idle: Duration | None
    ignore: str | Collection[str] | None
    rescue: bool | int | str | None


class Keywords(KeywordsButTimeout, total=False):
    timeout: Duration | None


@dataclass(frozen=True, init=False)
class Settings:
    """safe_dist's settings, validated and in their final types.

    `Settings(timeout="10m")` takes what `init` and `install` take and raises `ValueError` for a
    wrong key or value. `None` leaves a setting at its default. It reads no variable.
    """

    timeout: timedelta | None = None
    section_timeout: timedelta = timedelta(hours=2)
    max_wait: timedelta = timedelta(hours=24)
    warn_after: timedelta = timedelta(seconds=30)
    on_error: str = "stop"
    grace: timedelta = timedelta(seconds=10)
    strict: bool = False
    check_finite: bool = False
    keep_trace: bool = False
    report_dir: str = "safe_dist_reports"
    max_idle: timedelta | None = None
    ignore: frozenset[str] = frozenset()
    rescue: bool = False

    def __init__(self, /, **values: object) -> None:
        for name, value in values.items():
            if name not in _PARSERS:
                raise ValueError(f"safe-dist: unknown setting {name!r}; {nearest(name, NAMES)}")
            if value is not None:
                object.__setattr__(self, name, _PARSERS[name](name, value))


def wants_python_tap(environ: Mapping[str, str]) -> bool:
    """Return whether `SAFE_DIST_TAP` asks for the Python tap.

    A process keeps its tap from group to group, so there is no keyword for this.
    """
    value = environ.get(TAP_VARIABLE, "")
    return bool(value.strip()) and _choice(("auto", "python"), TAP_VARIABLE, value) == "python"


def resolve(keywords: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Return the settings from keywords and environment variables. A keyword wins."""
    wants_python_tap(environ)  # A wrong value raises here, like that of any setting.
    values = dict(keywords)
    for name, parse in _PARSERS.items():
        variable = _PREFIX + name.upper()
        if values.get(name) is None and environ.get(variable, "").strip():
            values[name] = parse(variable, environ[variable])
    return Settings(**values)


def unknown_variables(environ: Mapping[str, str]) -> list[str]:
    """Return a notice for each `SAFE_DIST` variable that is unknown, or is an invalid switch."""
    known = [*(_PREFIX + name.upper() for name in NAMES), DEBUG_VARIABLE, TAP_VARIABLE]
    notices = [
        f"ignoring the unknown variable {name}; {nearest(name, known)}"
        for name in environ
        if name.startswith(_PREFIX) and name not in known
    ]
    return notices + [
        f"ignoring {name}={environ[name]!r}, which is not a switch; set it to 1 or 0"
        for name in ("SAFE_DIST", DEBUG_VARIABLE)
        if environ.get(name, "").strip().lower() not in ("", *YES, *_NO)
    ]


def switched_off() -> bool:
    """Return whether `SAFE_DIST` turns safe_dist off."""
    return os.environ.get("SAFE_DIST", "").strip().lower() in _NO
