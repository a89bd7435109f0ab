"""Check files in shared folders without opening them. Another user can put anything there."""

import os
import stat
import sys
import tempfile
from pathlib import Path

from safe_dist._model.codec import UnreadableError

_SHARED_FOLDER_MODE = stat.S_ISVTX | stat.S_IWOTH
_MAX_FILE_BYTES = 16 << 20
"""A journal has 5 MiB, and a trace holds no more calls than a journal."""


def temporary_folder() -> Path:
    return Path(tempfile.gettempdir())


def is_own(path: Path) -> bool:
    """Return whether a path is this user's regular file or folder, and not a link to one."""
    try:
        found = path.lstat()
    except OSError:
        return False
    is_plain = stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)
    # Windows gives each user a temporary folder, and has no owner to compare.
    return is_plain and (sys.platform == "win32" or found.st_uid == os.geteuid())


def is_untrusted(path: Path) -> bool:
    """Return whether a path lies in a shared folder and is not the user's own file or folder."""
    if not os.path.lexists(path) or is_own(path):
        return False
    folder = path.parent.stat()
    return folder.st_mode & _SHARED_FOLDER_MODE == _SHARED_FOLDER_MODE or path.parent.samefile(
        temporary_folder()
    )


def require_file(path: Path, max_bytes: int = _MAX_FILE_BYTES) -> None:
    """Refuse a file that is too large to load, or a FIFO, whose opening would block for good."""
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):
        reason = "it is not a regular file" if os.access(path, os.R_OK) else "permission denied"
        raise UnreadableError(reason)
    require_size(found.st_size, max_bytes)


def require_size(size_bytes: int, max_bytes: int) -> None:
    """Raise `UnreadableError` if a file, or its unpacked content, is too large to load."""
    if size_bytes > max_bytes:
        raise UnreadableError(f"it is over {max_bytes >> 20} MiB, which is past the limit")
