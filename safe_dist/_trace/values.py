"""This module reads the present values of the names that the script's conditions test."""

import re
from collections.abc import Iterator
from types import FrameType

from safe_dist._model.origins import USER, origin
from safe_dist._model.snapshot import Value
from safe_dist._trace import plain
from safe_dist._trace.branches import tested_names

_FRAMES = 8
_NAMES = 16
_SECRET = re.compile(r"token|secret|passw|credential|auth|\w_?key\b|url|hook", re.IGNORECASE)


def _in_frame(frame: FrameType) -> Iterator[Value]:
    code = frame.f_code
    paths = [name.split(".") for name in tested_names(code.co_filename, frame.f_lineno or 0)]
    roots = plain.names_in(frame, {path[0] for path in paths[:_NAMES]}) if paths else {}
    for root, *rest in paths[:_NAMES]:
        name = ".".join((root, *rest))
        value = plain.attribute(roots.get(root, plain.UNREADABLE), *rest)
        # A report is pasted into public threads.
        if not (type(value) is str and _SECRET.search(name)) and (text := plain.show(value)):
            yield Value(code.co_name, name, text)


def on_stack(frame: FrameType | None) -> tuple[Value, ...]:
    users: list[FrameType] = []
    while frame is not None and len(users) < _FRAMES:
        users += [frame] * (origin(frame.f_code.co_filename) == USER)
        frame = frame.f_back
    return tuple(value for user in users for value in _in_frame(user))
