"""This module tells datasets apart, since equal indices mean equal samples only within one.

It loads no sample, and calls no method of the script's. What it finds can only keep a
warning back, and never causes one.
"""

import dis
import gc
import itertools
import re
from collections import deque
from collections.abc import Iterator
from inspect import getattr_static
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import Dataset, TensorDataset

from safe_dist._compat import tensors
from safe_dist._model.digest import fingerprint
from safe_dist._model.origins import USER, installed_package, origin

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


def _is_array(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "numpy" and hasattr(kind, "tolist")


def _names(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _is_the_scripts(file: str | None) -> bool:
    return bool(file and origin(file) == USER and not installed_package(file))


def _used_by(function: FunctionType) -> Iterator[Any]:
    """A rank's share can lie in a global, a closure or a default, as well as in an attribute."""
    names = list(dict.fromkeys(_names(function.__code__)))
    if any("rank" in name.lower() for name in names):
        yield torch.distributed.get_rank()
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    if _is_the_scripts(function.__code__.co_filename):
        for value in (function.__globals__.get(name) for name in names):
            yield value
            if type(value) is ModuleType and _is_the_scripts(vars(value).get("__file__")):
                yield from map(vars(value).get, names)


def _fetching(kind: type) -> Iterator[Any]:
    """This yields the methods that fetch a sample, and all that they use of their class."""
    if isinstance(getter := getattr_static(kind, "__getitem__", None), FunctionType):
        if not _reads_index(getter.__code__):
            raise _Unknowable
    elif getter and not (kind.__dictoffset__ or issubclass(kind, list | tuple | dict)):
        yield torch.distributed.get_rank()  # What it holds may differ between ranks.
    names = ["__getitem__", "__getitems__", "__call__"]
    for name in names:
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            yield member
            function = member.fget if type(member) is property else member
            code = function.__code__ if type(function) is FunctionType else None
            # The methods of a library's table would crowd out its data.
            if code and (Dataset in kind.__mro__ or _is_the_scripts(code.co_filename)):
                names += [used for used in _names(code) if used not in names]


def _held_by(value: Any) -> Iterator[Any]:
    """The methods of the built-in types get past a subclass's own, which may load a sample."""
    kind = type(value)
    own = object.__getattribute__(value, "__dict__") if _has_attributes(kind) else {}
    yield from list(own.values())
    containers: tuple[Any, ...] = list, tuple, dict, set, frozenset, deque
    if (base := next((base for base in containers if issubclass(kind, base)), None)) is None:
        # This finds what slots, cells and compiled classes hold.
        yield from (inner for inner in gc.get_referents(value)[:_PARTS] if inner is not own)
        return
    yield (length := base.__len__(value))
    if base is dict:
        yield from itertools.chain(*itertools.islice(dict.items(value), _FROM_EACH))
    elif base in (list, tuple):
        yield from base.__getitem__(value, slice(None, None, length // _FROM_EACH + 1))


def _has_attributes(kind: type) -> bool:
    return any("__dict__" in vars(base) for base in kind.__mro__)


def _parts(queue: deque[Any], code: deque[Any]) -> Iterator[object]:
    """The nearest come first, so that no large attribute can use up the others' share.

    What only functions lead to is added to `code`.
    """
    seen: dict[int, Any] = {}
    kinds: set[type] = set()
    for _ in range(_PARTS):
        if not queue:
            return
        kind = type(value := queue.popleft())
        if value is None or kind in (bool, int, float, range):
            yield value
        elif kind in (str, bytes):
            yield len(value), value[:: len(value) // 256 + 1]
        elif issubclass(kind, str | PurePath):
            yield (str if issubclass(kind, str) else PurePath).__str__(value)[-1024:]
        elif issubclass(kind, torch.Tensor):
            if tensors.plain(value) is value and value.is_cpu:
                yield value.shape, _spread(value.detach())
            else:
                yield torch.distributed.get_rank(), id(value)
        elif _is_array(kind):
            elements = _spread(value) if value.shape else value.tolist()
            yield value.shape, None if value.dtype.hasobject else elements
            queue += [elements] * value.dtype.hasobject
        elif id(value) not in seen and not issubclass(kind, type | ModuleType):
            seen[id(value)] = value
            yield kind.__name__
            if kind is FunctionType:
                code += _used_by(value)
            elif len(queue) < _PARTS:
                queue += _held_by(value)
            if kind not in kinds:
                kinds.add(kind)
                code += _fetching(kind)


def identity(*sources: Any) -> int | None:
    """This is a digest of what a dataset holds, or None if it may ignore the index."""
    code: deque[Any] = deque()
    try:
        with tensors.unobserved():
            return fingerprint([*_parts(deque(sources), code), *_parts(code, code)])
    except _Unknowable:
        return None


def holds_only_numbers(dataset: Any) -> bool:
    """Whole numbers may be keys, by which the training loop looks up each rank's own samples."""
    if type(dataset) is TensorDataset and len(dataset.tensors) == 1:
        (dataset,) = dataset.tensors
    if (kind := type(dataset)) in (range, list, tuple):
        return all(type(first) is int for first in dataset[:1])
    is_array = kind is torch.Tensor or _is_array(kind)
    return is_array and dataset.ndim == 1 and "int" in str(dataset.dtype)
