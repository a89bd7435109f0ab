"""The format and place of a journal: a memory-mapped file of last calls that outlives SIGKILL.

The file is a header, two slots for the latest snapshot, one for the training loop's state, a ring
of fixed-size records, and a ring of JSON descriptions that the records point into.
"""

import contextlib
import functools
import os
import socket
import stat
import struct
import sys
import tempfile
import time
from pathlib import Path

from safe_dist._faults import swallow, tolerate

if sys.platform != "win32":
    import fcntl

MAGIC = b"safedist"
FORMAT = 1
HEADER = struct.Struct("<8sI4xq")  # magic, format, bytes of descriptions written so far
KERNEL = struct.Struct("40s")
"""The id of the writer's kernel, which follows the header. Release 0.1.0 leaves it empty."""
SLOT = struct.Struct("<qII")  # sequence, length, checksum
RECORD = struct.Struct("<qqQQddqIII4x")
"""One call.

Its fields are a serial, a position, the digests before and after, the start, the end, a
description, a group, and the counts of steps and forward passes.
"""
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
FOLDER_PREFIX = "safe-dist-"
_RETENTION_S = 7 * 86400
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def folder() -> Path:
    """Create and return the user's private folder for journals, or raise `PermissionError`.

    Other users share the temporary folder. The private one is never removed, since one of them
    could then make it anew.
    """
    shared = Path(tempfile.gettempdir())
    if sys.platform == "win32":
        return shared  # Each user has their own.
    private = shared / f"{FOLDER_PREFIX}{os.geteuid()}"
    with contextlib.suppress(FileExistsError):  # Whatever has the name is judged below.
        private.mkdir(0o700)
    status = private.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise PermissionError(f"{private} is not a folder that only this user can write")
    return private


@functools.cache
def kernel() -> bytes:
    """Return an id of the running kernel, which all containers on a machine share."""
    with tolerate("reading the boot id", OSError):
        return KERNEL.pack(_BOOT_ID.read_bytes())
    return KERNEL.pack(socket.gethostname().encode())


def is_written_here(path: Path) -> bool:
    """Return whether a journal was written on this machine.

    Machines can share a folder on a network file system. Another machine's journal may look out of
    date and unlocked there while its rank is at work, and a mapping of it can raise SIGBUS once the
    file is removed.

    Never call this on the process's own journal: closing any descriptor of it drops the lock.
    """
    with path.open("rb") as file:
        return file.read(HEADER.size + KERNEL.size)[HEADER.size :] == kernel()


def remove_old_files() -> None:
    """Delete the user's week-old journals and markers, unless their writers are alive."""
    with tolerate("listing old journals", OSError):
        private = folder()
        owner = private.stat().st_uid
        # The first release kept its files in the shared folder itself.
        for path in (*private.glob(f"{PREFIX}*"), *private.parent.glob(f"{PREFIX}*")):
            with tolerate(f"removing {path.name}", OSError):
                status = path.lstat()
                ours = path.suffix in (".journal", ".printed") and status.st_uid == owner
                old = stat.S_ISREG(status.st_mode) and time.time() - status.st_mtime > _RETENTION_S
                if ours and old and not _is_locked(path):
                    path.unlink()


def _is_locked(path: Path) -> bool:
    """Return whether a live process holds a file's lock."""
    with path.open("rb") as file:
        return bool(owner_lives(file.fileno()))


def owner_lives(descriptor: int) -> bool | None:
    """Return whether a journal's writer still holds its lock, or None if that is unknown.

    Never call this on the process's own journal: closing any descriptor of it drops the lock.
    """
    if sys.platform == "win32":
        return None
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    except OSError as error:
        swallow("testing a journal's lock", error)
        return None
    fcntl.lockf(descriptor, fcntl.LOCK_UN)
    return False
