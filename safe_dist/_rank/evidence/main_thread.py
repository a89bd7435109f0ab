"""Inspect the main thread's stack from another thread, keeping no frame."""

import itertools
import threading
from types import FrameType

from safe_dist._model.origins import TORCH, USER, origin
from safe_dist._model.sites import Raw
from safe_dist._rank.evidence.interpreter import current_frames
from safe_dist._stacks.frames import walk

_IMPORT_AND_COMPILE_FILES = (
    "<frozen importlib._bootstrap>",
    "/torch/_dynamo/convert_frame.py",
    "/compile_fx.py",
)


def _top() -> FrameType | None:
    return current_frames().get(threading.main_thread().ident or 0)


def line() -> Raw | None:
    """Return the innermost line of the user's code."""
    frame = _top()
    while frame and origin(frame.f_code.co_filename) != USER:
        frame = frame.f_back
    return next(walk(frame), None)


def starts_the_group() -> bool:
    """Return whether it is inside `init_process_group`, which torch limits by itself."""
    return any(r.function == "init_process_group" and origin(r.file) == TORCH for r in walk(_top()))


def imports_or_compiles() -> bool:
    """Return whether the main thread is importing a library or in `torch.compile`.

    Only libraries' frames count, since a script can train while it is itself being imported.
    """
    inner = itertools.takewhile(
        lambda raw: origin(raw.file) != USER or "-packages" in raw.file, walk(_top())
    )
    return any(raw.file.replace("\\", "/").endswith(_IMPORT_AND_COMPILE_FILES) for raw in inner)
