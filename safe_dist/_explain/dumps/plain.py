"""Decode a dump's bytes, pickle or JSON, into plain data.

`pickle` is not safe even with imports refused: a few bytes make it allocate gigabytes for a memo
index, or hash a nest of shared tuples for ever or until its stack overflows. Here the memo is a
dictionary, a tuple becomes a list and a key must be text, so the cost is linear in the file's size.
"""

import pickletools
import struct
import sys
from typing import Any

from safe_dist._model.codec import UnreadableError, parse

MAX_CONTAINERS = 4_000_000
_MAX_OPCODES = 8 * MAX_CONTAINERS
PICKLE_MAGIC = b"\x80"

_OPCODE_NAMES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}
_BYTE = struct.Struct("B")
_WORD = struct.Struct("<I")
_ARGUMENTS = {
    **dict.fromkeys(("PROTO", "BINGET", "BINPUT", "BININT1", "LONG1", "SHORT_BINUNICODE"), _BYTE),
    **dict.fromkeys(("LONG_BINGET", "LONG_BINPUT", "BINUNICODE"), _WORD),
    "BININT2": struct.Struct("<H"),
    "BININT": struct.Struct("<i"),
    "BINFLOAT": struct.Struct(">d"),
    "FRAME": struct.Struct("<Q"),
}
_OPCODES = [(name := _OPCODE_NAMES.get(code, ""), _ARGUMENTS.get(name)) for code in range(256)]
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_TOO_MANY_CONTAINERS = (
    f"it has over {MAX_CONTAINERS:,} lists and dictionaries, which is past the limit"
)


def _pop_from(stack: list[Any], start: int) -> list[Any]:
    """Pop and return the stack's items from index `start` on."""
    if start < 0:
        raise IndexError(start)
    items = stack[start:]
    del stack[start:]
    return items


def _unpickle(data: bytes) -> Any:
    """Run the pickle opcodes that build plain data, and refuse all others.

    The branches are in the order of their frequency in torch's pickles.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    offset = 0
    number = 0
    containers = 0
    for _ in range(_MAX_OPCODES):
        name, argument = _OPCODES[data[offset]]
        offset += 1
        if argument:
            (number,) = argument.unpack_from(data, offset)
            offset += argument.size
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[number])
        elif name in ("LONG_BINPUT", "BINPUT", "MEMOIZE"):
            index = len(memo) if name == "MEMOIZE" else number
            # Picklers count up, and chosen numbers could make a dictionary slow.
            if index > len(memo) + 1:
                raise IndexError(index)
            memo[index] = stack[-1]
        elif name in ("BININT1", "BININT2", "BININT", "BINFLOAT"):
            stack.append(number)
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
            containers += 1
        elif name in ("SETITEMS", "SETITEM"):
            items = _pop_from(stack, marks.pop() if name == "SETITEMS" else len(stack) - 2)
            keys = items[::2]
            if set(map(type, keys)) - {str}:
                raise UnreadableError("it has a key that is not text, which torch never writes")
            dict.update(stack[-1], zip(keys, items[1::2], strict=True))
        elif name in ("APPENDS", "APPEND"):
            items = _pop_from(stack, marks.pop() if name == "APPENDS" else len(stack) - 1)
            list.extend(stack[-1], items)
        elif name in ("BINUNICODE", "SHORT_BINUNICODE"):
            # Equal keys that are one object are never compared letter by letter.
            stack.append(sys.intern(data[offset : offset + number].decode(errors="replace")))
            offset += number
        elif name == "LONG1":
            stack.append(int.from_bytes(data[offset : offset + number], "little", signed=True))
            offset += number
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _TUPLES or name == "TUPLE":
            stack.append(
                _pop_from(stack, len(stack) - _TUPLES[name] if name in _TUPLES else marks.pop())
            )
            containers += 1
        elif name == "STOP":
            return stack.pop()
        elif not name:
            raise ValueError(offset)
        elif name not in ("PROTO", "FRAME"):
            raise UnreadableError(f"it holds more than plain data ({name}), so it was not loaded")
        if containers > MAX_CONTAINERS:
            break
    raise UnreadableError(_TOO_MANY_CONTAINERS)


def load(data: bytes) -> Any:
    """Decode a pickle or JSON into lists, dicts and scalars, or raise `UnreadableError`."""
    if not data:
        raise UnreadableError("it is empty; likely the rank was killed as it began to write")
    if not data.startswith(PICKLE_MAGIC):
        if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
            raise UnreadableError(_TOO_MANY_CONTAINERS)
        try:
            return parse(data)
        except UnreadableError as error:
            raise UnreadableError(f"it is no pickle, and {error}") from None
    try:
        return _unpickle(data)
    except UnreadableError:
        raise
    except (LookupError, TypeError, ValueError, struct.error):
        raise UnreadableError("the pickle is damaged or cut short") from None
