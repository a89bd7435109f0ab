"""Read the script's source. `linecache` would swallow an exception from a signal handler."""

import importlib.util
import linecache
import os
from functools import lru_cache
from pathlib import Path

from safe_dist._faults import tolerate

START = ""
"""The folder in which the script started. Paths are shown relative to it."""
with tolerate("finding the working folder", FileNotFoundError):
    START = os.getcwd() + os.sep


@lru_cache(maxsize=256)
def lines(file: str) -> list[str]:
    """Return a file's lines, or none if it cannot be read."""
    if len(linecache.cache.get(file, ())) > 1:  # A notebook's cells are only there.
        return linecache.getlines(file)
    with tolerate(f"reading {file}", OSError, SyntaxError, ValueError):
        if (path := Path(START, file)).is_file():
            return [
                f"{line}\n" for line in importlib.util.decode_source(path.read_bytes()).split("\n")
            ]
    return []
