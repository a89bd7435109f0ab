"""Replace an attribute, or a function's code, in a way that can be undone."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from safe_dist._model.origins import OURS, origin

Function = Callable[..., Any]
Undo = Callable[[], None]


def replace(target: tuple[Any, str], wrap: Callable[[Any], Any]) -> Undo:
    """Replace the attribute `target` with `wrap(original)`, and return the undo."""
    owner, name = target
    original = getattr(owner, name)
    stored = vars(owner).get(name)
    wrapper = wrap(original)
    if isinstance(wrapper, types.FunctionType) and wrapper is not original:
        functools.update_wrapper(wrapper, original)
    setattr(owner, name, wrapper)

    def undo() -> None:
        # If another library has patched over it since, the wrapper stays, and does nothing.
        if vars(owner).get(name) is wrapper:
            if stored is None:
                delattr(owner, name)
            else:
                setattr(owner, name, stored)

    return undo


class WarningsPastWrappers:
    """Stand in for `warnings` in one of torch's modules, so that `stacklevel` skips our frames."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **kwargs: Any) -> None:
        frame: types.FrameType | None = sys._getframe(1)
        level = 2
        while stacklevel > 1 and frame:
            frame = frame.f_back
            level += 1
            if not frame or origin(frame.f_code.co_filename) != OURS:
                stacklevel -= 1
        self._module.warn(message, category, level, **kwargs)


def _trampoline(*args: Any, _safe_dist_hook: Function, **kwargs: Any) -> Any:
    return _safe_dist_hook(*args, **kwargs)


def divert(decorated: Function, hook: Function) -> Undo:
    """Patch a function in place, so that `from module import function` is covered too.

    The hook gets the original, followed by the call's arguments.
    """
    function: Any = inspect.unwrap(decorated)
    code = function.__code__
    defaults = function.__defaults__
    keyword_defaults = function.__kwdefaults__
    original = types.FunctionType(code, function.__globals__, None, defaults, function.__closure__)
    original.__kwdefaults__ = keyword_defaults
    signature = inspect.signature(function)
    function.__code__ = _trampoline.__code__
    function.__defaults__ = None
    function.__kwdefaults__ = {"_safe_dist_hook": functools.partial(hook, original)}
    function.__signature__ = signature

    def undo() -> None:
        function.__code__ = code
        function.__defaults__ = defaults
        function.__kwdefaults__ = keyword_defaults
        del function.__signature__

    return undo
