"""Cut what a client is asked to do into requests that a TCPStore takes well.

torch's server reads 4 KiB at a time and parses an unfinished request again from its start, so its
time grows with the square of a request's size. It drops the connection for more than 131,072 keys
in a request, or more than 8 MiB in a value. It answers with a value of any size.
"""

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
_BATCH = 4096
_AROUND_A_KEY = 32
"""About this many bytes of prefix and sizes go with each key."""
_PIECE = 4 << 20
_MARK = b"\0safe_dist, in pieces\0"
_HEAD = struct.Struct(f"<{len(_MARK)}sQI")
"""A value that is written in pieces begins with the mark, its length and its checksum."""


class Write(NamedTuple):
    """A client sets the values, and then makes the appends."""

    values: list[tuple[str, bytes]]
    appends: list[tuple[str, bytes]]


def as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


def _batches(items: Iterable[_T], size: Callable[[_T], int]) -> Iterator[list[_T]]:
    batch: list[_T] = []
    room = _BATCH
    for item in items:
        needed = size(item) + _AROUND_A_KEY
        if batch and needed > room:
            yield batch
            batch = []
            room = _BATCH
        batch.append(item)
        room -= needed
    if batch:
        yield batch


def reads(keys: Iterable[str]) -> Iterator[list[str]]:
    return _batches(keys, len)


def pieces(text: str | bytes) -> list[bytes]:
    data = as_bytes(text)
    return [data[at : at + _PIECE] for at in range(0, len(data) or 1, _PIECE)]


def _headed(value: bytes) -> bytes:
    if len(value) <= _PIECE and not value.startswith(_MARK):
        return value
    return _HEAD.pack(_MARK, len(value), zlib.crc32(value)) + value


def writes(values: Mapping[str, str | bytes]) -> Iterator[Write]:
    pairs = ((key, _headed(as_bytes(value))) for key, value in values.items())
    for batch in _batches(pairs, lambda pair: len(pair[0]) + len(pair[1])):
        key, value = batch[0]
        if len(value) <= _PIECE:
            yield Write(batch, [])
        else:
            first, *rest = pieces(value)
            yield Write([(key, first)], [(key, piece) for piece in rest])


def whole(value: bytes) -> bytes:
    """Return a value that was written in pieces, or nothing until its last piece has come."""
    if not value.startswith(_MARK) or len(value) < _HEAD.size:
        return value
    _, length, checksum = _HEAD.unpack_from(value)
    data = value[_HEAD.size :]
    return data if len(data) >= length and zlib.crc32(data[:length]) == checksum else b""
