"""Fetch, by a signal, the stack of a loader worker or of a rank that holds the GIL.

`faulthandler` writes the stack to a nameless file that the rank owns. The signal can cut a sleep
short, so it is sent only to explain an error that stops the job.
"""

import faulthandler
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from typing import IO, Any

from safe_dist._faults import swallow, tolerate
from safe_dist._process import catches
from safe_dist._stacks.sample_marks import marks

_SIGNAL = signal.SIGRTMAX - 5 if sys.platform == "linux" else 0
_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+) in (.*)')


def _nameless_file() -> IO[bytes]:
    # Some builds of Python, such as conda's, lack it.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("safe_dist-stacks"), "wb")
    return tempfile.TemporaryFile()


def enable() -> int:
    """Install the signal's handler, and return its file's descriptor, or -1 if that fails."""
    if not _SIGNAL or catches(os.getpid(), _SIGNAL):
        return -1
    try:
        with _nameless_file() as file:
            descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_WRONLY | os.O_APPEND)
    except OSError as error:
        swallow("making the file for stacks", error)
        return -1
    faulthandler.register(_SIGNAL, descriptor, all_threads=True)
    marks.open(os.getpid(), descriptor)
    return descriptor


def disable(descriptor: int) -> None:
    if descriptor >= 0:
        faulthandler.unregister(_SIGNAL)
        marks.close()
        os.close(descriptor)


def run_worker(loop: Callable[..., None] | Any, owner: int, descriptor: int, *args: Any) -> None:
    """Install the signal's handler, which a spawned worker lacks, and run DataLoader's loop."""
    if descriptor >= 0:
        with tolerate("opening the rank's file for stacks", OSError):
            file = os.open(f"/proc/{owner}/fd/{descriptor}", os.O_WRONLY | os.O_APPEND)
            faulthandler.register(_SIGNAL, file, all_threads=False)
        marks.open(owner, descriptor)
    loop(*args)


def fetch(pid: int, owner: int, descriptor: int) -> list[list[tuple[str, int, str]]]:
    """Return each thread's frames, innermost first. The main thread comes first."""
    # Without a handler the signal would kill the process.
    if descriptor < 0 or not catches(pid, _SIGNAL):
        return []
    text = ""
    with (
        tolerate("fetching a stack", OSError),
        open(f"/proc/{owner}/fd/{descriptor}", "rb", 0) as file,
    ):
        file.seek(0, os.SEEK_END)
        os.kill(pid, _SIGNAL)
        for _ in range(15):
            time.sleep(0.02)
            more = file.read().decode(errors="replace")
            if text and not more:
                break
            text += more
    threads = [_FRAME_PATTERN.findall(block) for block in reversed(text.split("\n\n"))]
    return [[(_unescape(f), int(n), name) for f, n, name in frames] for frames in threads if frames]


def _unescape(path: str) -> str:
    return re.sub(r"\\(x\w\w|u\w{4}|U\w{8})", lambda match: chr(int(match[1][1:], 16)), path)
