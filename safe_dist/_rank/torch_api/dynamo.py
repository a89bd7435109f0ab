"""Keep `torch.compile` out of safe_dist's frames, without importing the compiler."""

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
    """Exclude a function from compilation and, where torch allows it, all that it calls."""
    return _skip(function, callees=True)


def transparent(function: _F) -> _F:
    """Exclude a function from compilation, but not the script's code that it calls."""
    return _skip(function, callees=False)
