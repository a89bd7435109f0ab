"""Share the index of the sample that each thread is loading, where its rank can read it.

The memory is the start of the file for stacks, which a rank shares with its loader workers.
"""

import mmap
import os
import threading
from typing import Any

from safe_dist._faults import tolerate

_SLOT_COUNT = 509
_FIELDS_PER_SLOT = 3
SIZE = _SLOT_COUNT * _FIELDS_PER_SLOT * 8
_KIND_SAMPLE = 1
_KIND_BATCH = 2


class Mark:
    """One thread's slot: its native id, whether it loads a sample or a batch, and an index."""

    def __init__(self, numbers: memoryview, thread: int) -> None:
        self._numbers = numbers
        self._at = thread % _SLOT_COUNT * _FIELDS_PER_SLOT
        self._thread = thread

    def _set(self, kind: int, index: Any) -> None:
        numbers = self._numbers
        at = self._at
        try:
            numbers[at + 2] = index
        except (TypeError, ValueError):
            kind = 0  # This index is no number that fits.
        numbers[at] = self._thread
        numbers[at + 1] = kind

    def sample(self, index: Any) -> None:
        self._set(_KIND_SAMPLE, index)

    def batch(self, first: Any) -> None:
        self._set(_KIND_BATCH, first)

    def clear(self) -> None:
        self._numbers[self._at + 1] = 0

    def read(self) -> str:
        """Return what the thread is loading, in words, or ""."""
        thread, kind, index = self._numbers[self._at : self._at + _FIELDS_PER_SLOT]
        words = {
            _KIND_SAMPLE: f"sample {index}",
            _KIND_BATCH: f"the batch that begins with sample {index}",
        }
        return words.get(kind, "") if thread == self._thread else ""


class _Marks:
    """The shared slots. A forked worker inherits the mapping, and a spawned one opens it."""

    def __init__(self) -> None:
        self._numbers: memoryview | None = None

    def open(self, owner: int, descriptor: int) -> None:
        """Map the file that process `owner` has open as `descriptor`."""
        path = f"/proc/{owner}/fd/{descriptor}"
        with (
            tolerate("sharing the samples' indices", OSError, ValueError),
            open(path, "r+b") as file,
        ):
            if owner == os.getpid():
                os.posix_fallocate(file.fileno(), 0, SIZE)
            self._numbers = memoryview(mmap.mmap(file.fileno(), SIZE)).cast("q")

    def close(self) -> None:
        self._numbers = None

    def own(self) -> Mark | None:
        """Return the calling thread's slot, or None if nothing is mapped."""
        numbers = self._numbers
        return None if numbers is None else Mark(numbers, threading.get_native_id())

    def loading(self, process: int) -> str:
        """Return what the main thread of the rank, or of one of its workers, is loading."""
        numbers = self._numbers
        return "" if numbers is None else Mark(numbers, process).read()


marks = _Marks()
