"""Read the present values of the names that the script's conditions test."""

import hashlib
from collections.abc import Iterator
from types import FrameType

from safe_dist._model.origins import USER, origin
from safe_dist._model.snapshot import Value
from safe_dist._rank.evidence import plain
from safe_dist._stacks.branches import tested_names

_MAX_FRAMES = 8
_MAX_NAMES = 16


def _digest(text: str, key: str) -> str:
    data = text.encode(errors="backslashreplace")
    return hashlib.blake2b(data, key=key.encode(), digest_size=2).hexdigest() if text else ""


def _in_frame(frame: FrameType, key: str) -> Iterator[Value]:
    code = frame.f_code
    names = tested_names(code.co_filename, frame.f_lineno or 0)[:_MAX_NAMES]
    paths = [name.split(".") for name in names]
    roots = plain.names_in(frame, {path[0] for path in paths}) if paths else {}
    for name, (root, *rest) in zip(names, paths, strict=True):
        if found := plain.describe(plain.attribute(roots.get(root, plain.UNREADABLE), *rest)):
            digest = _digest(found.private, key)
            yield Value(code.co_name, name, found.public, digest, digest and found.private_kind)


def on_stack(frame: FrameType | None, key: str) -> tuple[Value, ...]:
    """Return the tested values of the script's innermost frames, with text hashed under `key`."""
    users: list[FrameType] = []
    while frame is not None and len(users) < _MAX_FRAMES:
        if origin(frame.f_code.co_filename) == USER:
            users.append(frame)
        frame = frame.f_back
    return tuple(value for user in users for value in _in_frame(user, key))
