"""This module tells datasets apart, since equal indices mean equal samples only within one.

It loads no sample. What it finds can only keep a warning back, and never causes one.
"""

import dis
import itertools
import os
import re
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

import torch

from safe_dist._compat import tensors
from safe_dist._model.digest import fingerprint

_DEEPEST = 6
_PARTS = 2000
_FROM_EACH = 16
_ELEMENTS = 1024


class _Unknowable(Exception):
    """The index does not say which sample the dataset gives."""


def _reads_index(code: CodeType) -> bool:
    """The first thing that `__getitem__` does with its index must be to read it."""
    for instruction in dis.get_instructions(code):
        # Newer interpreters join two uses of variables in one instruction.
        uses = re.findall("(LOAD|STORE)_(?:FAST|DEREF|CLOSURE)", instruction.opname)
        names = instruction.argval if len(uses) > 1 else [instruction.argval]
        for use, name in zip(uses, names, strict=False):
            if name in code.co_varnames[1:2]:
                return bool(use == "LOAD")
    return False


def _spread(array: Any) -> object:
    """A few elements from all over an array stand for it."""
    shape = array.shape
    inner = max(int((_ELEMENTS / _FROM_EACH) ** (1 / max(len(shape) - 1, 1))), 1)
    counts = [_FROM_EACH, *[inner] * len(shape)]
    steps = (-(-size // count) or 1 for size, count in zip(shape, counts, strict=False))
    return array[tuple(slice(step // 2, None, step) for step in steps)].tolist()


def _parts(value: Any, depth: int, seen: set[int]) -> Iterator[object]:
    kind = type(value)
    if value is None or kind in (bool, int, float, range):
        yield value
    elif issubclass(kind, str | bytes):
        yield len(value), value[:: len(value) // 256 + 1]
    elif issubclass(kind, os.PathLike):
        yield os.fspath(value)
    elif issubclass(kind, torch.Tensor):
        readable = tensors.plain(value) is value and value.is_cpu
        yield (
            (value.shape, _spread(value.detach()))
            if readable
            else (torch.distributed.get_rank(), id(value))
        )
    elif kind.__module__.partition(".")[0] == "numpy" and hasattr(kind, "shape"):
        yield value.shape, _spread(value) if value.shape else value.tolist()
    elif depth < _DEEPEST and id(value) not in seen:
        seen.add(id(value))
        yield kind.__name__
        for inner in _inside(value):
            yield from _parts(inner, depth + 1, seen)


def _inside(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield len(value)
        yield from value[:: len(value) // _FROM_EACH + 1]
    elif isinstance(value, dict):
        yield len(value)
        yield from itertools.chain.from_iterable(list(itertools.islice(value.items(), _FROM_EACH)))
    elif not isinstance(value, type | ModuleType):
        getter = getattr(type(value), "__getitem__", None)
        code = getattr(getter, "__code__", None)
        if code and not _reads_index(code):
            raise _Unknowable
        names = (*code.co_names, *code.co_freevars) if code else ()
        opaque = getter and not hasattr(value, "__dict__")
        if opaque or any("rank" in name.lower() for name in names):
            yield torch.distributed.get_rank()  # It may differ between ranks.
        yield from list(getattr(value, "__dict__", {}).values())


def identity(dataset: Any) -> int | None:
    """This is a digest of what the dataset holds, or None if it may ignore the index."""
    try:
        with tensors.unobserved():
            parts = list(itertools.islice(_parts(dataset, 0, set()), _PARTS))
    except _Unknowable:
        return None
    return fingerprint(parts)
