"""Tests and benchmarks keep the compiled tap in this checkout, and never in the user's cache."""

import fcntl
import functools
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

CACHES = Path(__file__).resolve().parents[2] / "build" / "caches"
WITHOUT_A_BUILD = CACHES / "no-tap"


@functools.cache
def build():
    """This returns the build's path. Only the first caller after a change of source compiles."""
    home = CACHES / f"tap-{zlib.crc32(os.environ.get('CXXFLAGS', '').encode()):08x}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        answer = subprocess.check_output(
            [sys.executable, "-m", "safe_dist", "build-tap", "--json"],
            env=os.environ | {"XDG_CACHE_HOME": str(home)},
        )
    return Path(json.loads(answer)["path"])


def variables(tap):
    """A process that has these variables runs the `python` or the `compiled` tap."""
    if tap == "python":
        return {"SAFE_DIST_TAP": "python"}
    return {"SAFE_DIST_TAP": "auto", "XDG_CACHE_HOME": str(build().parents[1])}
