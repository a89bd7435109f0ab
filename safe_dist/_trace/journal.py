"""A rank's last calls in a memory-mapped local file, which outlives a SIGKILL.

The file is a header, two slots for the latest snapshot, one for the training loop's state, a ring
of fixed-size records, and a ring of JSON descriptions that the records point into.
"""

import contextlib
import mmap
import os
import struct
import sys
import tempfile
import time
import uuid
import zlib
from pathlib import Path

from safe_dist._model.codec import dumps

if sys.platform != "win32":
    import fcntl

MAGIC = b"safedist"
FORMAT = 1
HEADER = struct.Struct("<8sI4xq")  # magic, format, bytes of descriptions written so far
SLOT = struct.Struct("<qII")  # sequence, length, checksum
RECORD = struct.Struct("<qqQQddqIII4x")
"""Serial, position, digests before and after, start, end, description, group, steps, forwards."""
LENGTH = struct.Struct("<I")
_ENDED, _ENDED_AT = struct.Struct("<d"), 40

SLOT_SIZE, RECORDS, TEXT_SIZE = 1 << 18, 1 << 15, 1 << 21
SLOTS_AT = 64
TRAINING_AT = SLOTS_AT + 2 * SLOT_SIZE
RECORDS_AT = TRAINING_AT + SLOT_SIZE
TEXT_AT = RECORDS_AT + RECORDS * RECORD.size
SIZE = TEXT_AT + TEXT_SIZE

PREFIX = "safe_dist-"
_KEPT_FOR = 7 * 86400


def folder() -> Path:
    return Path(tempfile.gettempdir())


def remove_old_files() -> None:
    """Journals of killed jobs stay for `safe-dist explain`, but not for ever."""
    with contextlib.suppress(OSError):
        for path in folder().glob(f"{PREFIX}*"):
            with contextlib.suppress(OSError):
                if path.suffix in (".journal", ".printed") and (
                    time.time() - path.stat().st_mtime > _KEPT_FOR and not _is_locked(path)
                ):
                    path.unlink()


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(owner_lives(file.fileno()))


def owner_lives(descriptor: int) -> bool | None:
    """None if that cannot be told. Never ask about your own: closing any copy drops the lock."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return None
    fcntl.lockf(descriptor, fcntl.LOCK_UN)
    return False


class Journal:
    def __init__(self) -> None:
        self.path: Path | None = None
        self.problem = ""
        self.serial = 0
        self.epoch = 0
        """Changes while older descriptions are still whole: whoever caches offsets starts anew."""
        self._descriptor = -1
        self._written = self._published = 0
        try:
            self.memory = self._map_file()
        except OSError as error:
            self.problem = str(error)
            self.remove()
            self.memory = mmap.mmap(-1, SIZE)
        HEADER.pack_into(self.memory, 0, MAGIC, FORMAT, 0)

    def _map_file(self) -> mmap.mmap:
        if sys.platform != "linux":
            return mmap.mmap(-1, SIZE)
        self.path = folder() / f"{PREFIX}{uuid.uuid4().hex}.journal"
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        # A sparse file would turn a full disk into SIGBUS.
        os.posix_fallocate(self._descriptor, 0, SIZE)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return mmap.mmap(self._descriptor, SIZE)

    def rename(self, run: str, rank: int) -> None:
        if self.path:
            with contextlib.suppress(OSError):
                self.path = self.path.rename(self.path.with_name(f"{PREFIX}{run}-{rank}.journal"))

    def remove(self) -> None:
        """The memory stays usable, for a thread that is still in a call."""
        path, self.path = self.path, None
        if path and self._descriptor >= 0:
            with contextlib.suppress(OSError):
                path.unlink()
            os.close(self._descriptor)

    def describe(self, value: object) -> int:
        """Returns the offset at which the value can be read back."""
        data = dumps(value).encode()[: TEXT_SIZE // 8]
        size, offset = LENGTH.size + len(data), self._written
        if offset % TEXT_SIZE + size > TEXT_SIZE:
            offset += TEXT_SIZE - offset % TEXT_SIZE
        self._written = offset + size
        self.epoch = self._written // (TEXT_SIZE // 4)
        HEADER.pack_into(self.memory, 0, MAGIC, FORMAT, self._written)
        start = TEXT_AT + offset % TEXT_SIZE
        self.memory[start : start + size] = LENGTH.pack(len(data)) + data
        return offset

    def end(self, serial: int, when: float) -> None:
        if self.serial - serial < RECORDS:
            at = RECORDS_AT + serial % RECORDS * RECORD.size
            _ENDED.pack_into(self.memory, at + _ENDED_AT, when)

    def void(self, serial: int) -> None:
        at = RECORDS_AT + serial % RECORDS * RECORD.size
        self.memory[at : at + 8] = bytes(8)

    def publish(self, snapshot: str) -> None:
        """The slots alternate, so that one is whole whenever the process dies."""
        if self._fill(
            SLOTS_AT + (self._published + 1) % 2 * SLOT_SIZE, self._published + 1, snapshot
        ):
            self._published += 1

    def note_training(self, training: object) -> None:
        self._fill(TRAINING_AT, self.serial, dumps(training))

    def _fill(self, start: int, sequence: int, text: str) -> bool:
        data = text.encode()
        if fits := SLOT.size + len(data) <= SLOT_SIZE:
            entry = SLOT.pack(sequence, len(data), zlib.crc32(data)) + data
            self.memory[start : start + len(entry)] = entry
        return fits
