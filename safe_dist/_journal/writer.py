"""Write this rank's journal."""

import mmap
import os
import sys
import uuid
import zlib
from pathlib import Path

from safe_dist import _log
from safe_dist._faults import swallow, tolerate
from safe_dist._journal.layout import (
    ENDED,
    ENDED_AT,
    FORMAT,
    HEADER,
    KERNEL,
    LENGTH,
    MAGIC,
    PREFIX,
    RECORD,
    RECORDS,
    RECORDS_AT,
    SIZE,
    SLOT,
    SLOT_SIZE,
    SLOTS_AT,
    TEXT_AT,
    TEXT_SIZE,
    TRAINING_AT,
    folder,
    kernel,
)
from safe_dist._model.codec import dumps

if sys.platform != "win32":
    import fcntl

_ENDS_AT = RECORDS_AT + ENDED_AT
_RECORD_SIZE = RECORD.size
_write_end = ENDED.pack_into
_SINK = mmap.mmap(-1, SIZE)
"""Takes the writes of a thread that is still in a call when its journal closes."""


class Journal:
    """The journal that a rank writes, in a locked file where possible and otherwise in memory.

    Callers write the records under the recorder's lock. One background thread writes the slots.
    """

    # The compiled tap reads these in place.
    __slots__ = ("__dict__", "memory", "serial")

    def __init__(self) -> None:
        self.path: Path | None = None
        self.problem = ""
        self.serial = 0
        self.epoch = 0
        """Changes before old descriptions are overwritten, to invalidate cached offsets."""
        self.memory = _SINK
        self.out_of_date = False
        """Whether the latest snapshot did not fit its slot, so that readers see an earlier one."""
        self._descriptor = -1
        self._written = 0
        self._published = 0
        try:
            self.memory = self._map_file()
        except OSError as error:
            swallow("making the journal", error)
            self.problem = str(error)
            self.close()
            self.memory = mmap.mmap(-1, SIZE)
        HEADER.pack_into(self.memory, 0, MAGIC, FORMAT, 0)
        KERNEL.pack_into(self.memory, HEADER.size, kernel())

    def _map_file(self) -> mmap.mmap:
        """Create, lock and map the file. Outside Linux, map anonymous memory."""
        if sys.platform != "linux":
            return mmap.mmap(-1, SIZE)
        self.path = folder() / f"{PREFIX}{uuid.uuid4().hex}.journal"
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        # A sparse file would turn a full disk into SIGBUS.
        os.posix_fallocate(self._descriptor, 0, SIZE)
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return mmap.mmap(self._descriptor, SIZE)

    def rename(self, run: str, rank: int) -> None:
        """Put the run and the rank into the file's name."""
        if self.path:
            with tolerate("naming the journal", OSError):
                self.path = self.path.rename(self.path.with_name(f"{PREFIX}{run}-{rank}.journal"))

    def unlink(self) -> None:
        """Remove the file but keep its lock, so that open readers still see this rank alive."""
        if path := self.path:
            self.path = None
            with tolerate("removing the journal", OSError):
                path.unlink()

    def close(self) -> None:
        """Remove the file, release its lock, and send later writes to `_SINK`."""
        self.unlink()
        self.memory = _SINK
        if (descriptor := self._descriptor) >= 0:
            self._descriptor = -1
            os.close(descriptor)

    def describe(self, value: object) -> int:
        """Append a value to the ring of descriptions as JSON, and return its offset."""
        data = dumps(value).encode()[: TEXT_SIZE // 8]
        size = LENGTH.size + len(data)
        offset = self._written
        if offset % TEXT_SIZE + size > TEXT_SIZE:
            offset += TEXT_SIZE - offset % TEXT_SIZE
        self._written = offset + size
        self.epoch = self._written // (TEXT_SIZE // 4)
        HEADER.pack_into(self.memory, 0, MAGIC, FORMAT, self._written)
        start = TEXT_AT + offset % TEXT_SIZE
        self.memory[start : start + size] = LENGTH.pack(len(data)) + data
        return offset

    def end(self, serial: int, when: float) -> None:
        """Store a call's end time, unless its record has been overwritten."""
        if self.serial - serial < RECORDS:
            _write_end(self.memory, _ENDS_AT + serial % RECORDS * _RECORD_SIZE, when)

    def void(self, serial: int) -> None:
        """Erase a call's serial, so that readers skip its record."""
        at = RECORDS_AT + serial % RECORDS * RECORD.size
        self.memory[at : at + 8] = bytes(8)

    def publish(self, snapshot: str) -> None:
        """Store an encoded snapshot. Two slots alternate, so that one is intact after any crash."""
        sequence = self._published + 1
        self.out_of_date = not self._write_slot(
            SLOTS_AT + sequence % 2 * SLOT_SIZE, sequence, snapshot
        )
        if not self.out_of_date:
            self._published = sequence

    def note_training(self, training: object) -> None:
        """Store the training loop's state in its slot."""
        self._write_slot(TRAINING_AT, self.serial, dumps(training))

    def _write_slot(self, start: int, sequence: int, text: str) -> bool:
        """Write `text` with its checksum to the slot at `start`. Return whether it fitted."""
        data = text.encode()
        if fits := SLOT.size + len(data) <= SLOT_SIZE:
            entry = SLOT.pack(sequence, len(data), zlib.crc32(data)) + data
            self.memory[start : start + len(entry)] = entry
        else:
            _log.debug(f"{len(data)} bytes do not fit a slot of the journal")
        return fits
