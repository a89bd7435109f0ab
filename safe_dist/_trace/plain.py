"""These functions read the script's values without running its code or touching a device."""

import inspect
import math
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from safe_dist._faults import tolerate

UNREADABLE = object()
_SCALARS = (bool, int, float, str, type(None))
_EXTENTS = ("shape", "size", "num_rows")
_LONGEST_LOOP = 1024
_UNSHARED = 3
"""These references are the frame's, a variable's and the argument's."""
_SEEING_LOCALS = {"locals", "vars", "eval", "exec"}


def names_in(frame: types.FrameType, names: Iterable[str]) -> dict[str, Any]:
    """Before Python 3.13, a look at a function's variables leaves them in a dict of the frame's.

    That dict would keep tensors alive, so it is emptied again. A frame that may use it is not read.
    """
    code = frame.f_code
    copied = sys.version_info < (3, 13) and bool(code.co_flags & inspect.CO_OPTIMIZED)
    if copied and (frame.f_trace or _SEEING_LOCALS.intersection(code.co_names)):
        return {}
    own = frame.f_locals
    found = {name: own.get(name, frame.f_globals.get(name, UNREADABLE)) for name in names}
    if copied and sys.getrefcount(own) <= _UNSHARED:
        own.clear()
    return found


def attribute(value: Any, *path: str) -> Any:
    """A property, or an attribute that `__getattr__` makes up, is unreadable."""
    for name in path:
        if value is UNREADABLE:
            break
        owner = value
        value = inspect.getattr_static(owner, name, UNREADABLE)
        if type(value) is types.MemberDescriptorType:
            with tolerate("reading a slot", AttributeError, TypeError):
                value = value.__get__(owner)
    return value


def show(value: Any) -> str | None:
    kind = type(value)
    if kind is torch.Tensor:
        small = value.is_cpu and value.layout is torch.strided and value.numel() == 1
        return show(value.item()) if small else None
    if kind.__module__ == "numpy" and issubclass(kind, sys.modules["numpy"].generic):
        return show(value.item())
    if kind in _SCALARS:
        return f"{value:.6g}" if kind is float else f"{value!r:.60}"
    if issubclass(kind, dict):
        keys = list(dict.keys(value))
        if len(keys) <= 12 and all(type(key) is str for key in keys):
            return f"{{{', '.join(keys):.160}}}"
        return f"{len(keys):,} keys"
    return f"{len(value):,} items" if kind in (list, tuple, set, range) else None


def message(error: BaseException) -> str:
    """An exception's own `__str__` is the script's code, and its arguments may be on a device."""
    arguments = [argument for argument in error.args if type(argument) in _SCALARS]
    built_in = type(attribute(type(error), "__str__")) is types.WrapperDescriptorType
    whole = built_in and len(arguments) == len(error.args)
    text = str(error) if whole else ", ".join(map(str, arguments))
    return f"{type(error).__name__}: {text}".removesuffix(": ")


class _View:
    """Code that is handed this can read an object's plain attributes, and call or set nothing."""

    __slots__ = ("__seen",)

    def __init__(self, seen: Any) -> None:
        self.__seen = seen

    def __getattr__(self, name: str) -> Any:
        seen = self.__seen
        value = attribute(seen, name)
        of_an_array = name in _EXTENTS and type(value) is types.GetSetDescriptorType
        if of_an_array or (type(seen) is torch.Tensor and name == "size"):
            return getattr(seen, name)
        if value is UNREADABLE:
            raise AttributeError(name)
        return _run(value.fget, seen) if type(value) is property else _view(value)

    def __getitem__(self, index: int) -> Any:
        if type(self.__seen) not in (list, tuple) or index >= _LONGEST_LOOP:
            raise TypeError("not a short, plain sequence")
        return _view(self.__seen[index])

    def __len__(self) -> int:
        seen = self.__seen
        method = attribute(type(seen), "__len__")
        if type(seen) is torch.Tensor or type(method) is types.WrapperDescriptorType:
            return len(seen)
        return int(_run(method, seen))

    def __bool__(self) -> bool:
        return attribute(type(self.__seen), "__len__") is UNREADABLE or len(self) > 0


_PURE = {function.__name__: function for function in (len, int, min, max, abs, round, divmod)}


def _view(value: Any) -> Any:
    return value if type(value) in _SCALARS or value is math else _View(value)


def _run(method: Any, owner: Any) -> Any:
    """This runs a copy of the method that sees everything through views."""
    if type(method) is not types.FunctionType:
        raise TypeError("not a plain method")
    code = method.__code__
    known = method.__globals__
    names = {name: _view(known[name]) for name in code.co_names if name in known}
    cells = tuple(types.CellType(_view(cell.cell_contents)) for cell in method.__closure__ or ())
    copy = types.FunctionType(code, {**names, "__builtins__": _PURE}, closure=cells)
    return copy(_View(owner))


def length(sized: Any) -> int | None:
    """A `__len__` may scan files or communicate, so only one that merely reads gives an answer."""
    with tolerate("reading a length", Exception):
        return len(_View(sized))
    return None
