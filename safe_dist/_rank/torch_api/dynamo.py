"""These marks keep `torch.compile` out of safe_dist's frames, without importing the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_F = TypeVar("_F", bound=Callable[..., Any])
_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)


def _skip(function: _F, callees: bool) -> _F:
    if hasattr(_frames, "set_code_exec_strategy"):
        action = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(
            action.SKIP, action.SKIP if callees else action.DEFAULT
        )
        _frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(function.__code__)
    return function


def uncompiled(function: _F) -> _F:
    """Neither the function nor, where torch allows it, anything that it calls is compiled."""
    return _skip(function, callees=True)


def transparent(function: _F) -> _F:
    """The function is not compiled, but the user's code that it calls still can be."""
    return _skip(function, callees=False)
