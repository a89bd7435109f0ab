"""A rank's last calls in a memory-mapped local file, which outlives a SIGKILL.

The file is a header, two slots for the latest snapshot, one for the training loop's state, a ring
of fixed-size records, and a ring of JSON descriptions that the records point into.
"""

import contextlib
import struct
import sys
import tempfile
import time
from pathlib import Path

if sys.platform != "win32":
    import fcntl

MAGIC = b"safedist"
FORMAT = 1
HEADER = struct.Struct("<8sI4xq")  # magic, format, bytes of descriptions written so far
SLOT = struct.Struct("<qII")  # sequence, length, checksum
RECORD = struct.Struct("<qqQQddqIII4x")
"""Serial, position, digests before and after, start, end, description, group, steps, forwards."""
LENGTH = struct.Struct("<I")
ENDED = struct.Struct("<d")
ENDED_AT = 40

SLOT_SIZE = 1 << 18
RECORDS = 1 << 15
TEXT_SIZE = 1 << 21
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
