"""Load the compiled tap that `safe-dist build-tap` has built. A job never compiles one.

Only the thread that makes the default group uses this module.
"""

import ctypes
import importlib.machinery
import importlib.util
import os
from types import ModuleType

from safe_dist import _log
from safe_dist._compiled_tap import cache
from safe_dist._compiled_tap.cache import BuildError
from safe_dist._faults import swallow
from safe_dist._settings import wants_python_tap

_CLOSE_ON_EXEC = 1

_module: ModuleType | None = None
"""A library cannot be unloaded, so a process loads at most one."""
_in_use = False
_problem = ""


def _import(library: bytes) -> ModuleType:
    """Import the library from a copy in memory, which holds exactly the checked bytes.

    A mapped file would kill the job with SIGBUS once somebody cleared the cache on a shared home.
    """
    # conda's Pythons lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"safe_dist-tap", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    # It stays open: the linker and debuggers know the library by this path from now on.
    with open(descriptor, "wb", closefd=False) as copy:
        copy.write(library)
    path = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
    loader = importlib.machinery.ExtensionFileLoader(cache.MODULE, path)
    spec = importlib.machinery.ModuleSpec(cache.MODULE, loader, origin=path)
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def load() -> ModuleType | None:
    """Return the compiled tap, or None if the Python tap is to work alone."""
    global _module, _in_use, _problem
    _in_use = False
    _problem = ""
    try:
        if wants_python_tap(os.environ) or not (_module or cache.has_builds()):
            return None
        _module = _module or _import(cache.read(cache.folder() / cache.file_name()))
    except Exception as error:
        swallow("loading the compiled tap", error)
        known = isinstance(error, BuildError)
        _problem = str(error) if known else f"the build cannot be loaded: {error!r:.200}"
        return None
    _log.debug("the compiled tap is loaded")
    _in_use = True
    return _module


def in_use() -> bool:
    """Return whether the last `load` returned the compiled tap."""
    return _in_use


def problem() -> str:
    """Return why the last `load` failed, if the user has built a tap and wants it."""
    return _problem
