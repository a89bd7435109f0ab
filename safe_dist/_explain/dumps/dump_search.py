"""Find Flight Recorder dumps, and sort them into jobs by their names.

torch names a dump with a prefix of the user's choice and then the rank. The content has no rank.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO

from safe_dist._explain import trust
from safe_dist._explain.dumps.plain import PICKLE_MAGIC
from safe_dist._explain.runs import search
from safe_dist._model.codec import UnreadableError

_EXTENSIONS = r"(?:\.[A-Za-z]+|\.bz2)*"
# A copy may have a number of its own behind the rank, as in "rank_2 (1)" or "rank2_of_8".
_RANK_INSIDE = re.compile(
    r"(.*rank[_-]?)([0-9]+)"
    rf"((?:\.[0-9]+| \([0-9]+\)|[_-](?:of|step|iter)_?[0-9]+|\D*){_EXTENSIONS})",
    re.DOTALL | re.IGNORECASE,
)
_RANK_AT_THE_END = re.compile(rf"(.*?)([0-9]+)({_EXTENSIONS})", re.DOTALL)
_TORCH_DEFAULT_NAME = re.compile(r"trace_rank_[0-9]+(\.gz|\.bz2|\.xz|\.zst)?$")
_COMPRESSION_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_RECORDER_KEYS = re.compile(rb"pg_config|comm_lib_version|collective_seq_id|profiling_name")
_HEAD_BYTES = 4096
_FILES_SAMPLED = 3


def split_name(path: Path) -> tuple[str, str, str]:
    """Split a dump's file name into its prefix, the rank's digits and the suffix."""
    parts = _RANK_INSIDE.fullmatch(path.name) or _RANK_AT_THE_END.fullmatch(path.name)
    return (parts[1], parts[2], parts[3]) if parts else (path.name, "", "")


def _read_up_to(file: IO[bytes], max_bytes: int) -> bytes:
    """Read up to `max_bytes` in chunks. A single `read` would allocate that much for any file."""
    content = bytearray()
    while chunk := file.read(min(max_bytes - len(content), 1 << 20)):
        content += chunk
    return bytes(content)


def read_unpacked(path: Path, max_bytes: int) -> bytes:
    """Return up to `max_bytes` of a file's content, decompressed if necessary."""
    with path.open("rb") as file:
        if not file.peek().startswith(_COMPRESSION_MAGIC):
            return _read_up_to(file, max_bytes)
        from xopen import xopen  # The commands start faster without it.

        try:
            with xopen(file, "rb", threads=0) as stream:
                return _read_up_to(stream, max_bytes)
        except Exception as error:  # Each decompressor has an error class of its own.
            raise UnreadableError(f"it cannot be unpacked: {error}") from None


def _head(path: Path) -> bytes:
    """Return the first bytes of a file's content, or nothing if it cannot be read."""
    with contextlib.suppress(OSError, UnreadableError):
        if path.is_file():
            return read_unpacked(path, _HEAD_BYTES)
    return b""


def is_dump(path: Path) -> bool:
    """Return whether a file's name or first bytes suggest a dump.

    A damaged dump counts too, so that it is refused with a reason.
    """
    head = _head(path)
    _, digits, suffix = split_name(path)
    is_a_numbered_pickle = head.startswith(PICKLE_MAGIC) and digits and not suffix
    return bool(_TORCH_DEFAULT_NAME.search(path.name) or is_a_numbered_pickle) or looks_like_a_dump(
        head
    )


def looks_like_a_dump(head: bytes) -> bool:
    """Return whether the bytes begin a pickle or JSON with the Flight Recorder's keys."""
    # JSON that Windows saved has a mark in front, and may have a zero in every other byte.
    text = head[:_HEAD_BYTES].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return text.startswith((PICKLE_MAGIC, b"{")) and bool(_RECORDER_KEYS.search(text))


def named_by_torch(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield the trusted files among `names` that have torch's default name for a dump."""
    dumps = (folder / name for name in names if _TORCH_DEFAULT_NAME.search(name))
    return (dump for dump in dumps if not trust.is_untrusted(dump))


def folders_beside(log: Path) -> list[Path]:
    """Return the folders with dumps next to a log, or one level down.

    If some are named after the log, only those are returned.
    """
    listings = search.folders_below(log.parent, depth=1)
    found = sorted(folder for folder, names in listings if any(named_by_torch(folder, names)))
    stem = log.name.partition(".")[0]
    return [folder for folder in found if folder.name.startswith(stem)] or found


def dumps_under(path: Path) -> Iterator[Path]:
    """Yield the dumps at or below a path.

    Only a few of the files with one name pattern are opened, since a data set can have millions.
    """
    if not path.is_dir():
        yield from filter(is_dump, [path])
        return
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not trust.is_untrusted(Path(folder, name)))
        families = defaultdict(list)
        for file in (Path(folder, name) for name in sorted(names)):
            prefix, digits, suffix = split_name(file)
            if digits and not search.is_ours(file):
                families[prefix, suffix].append(file)
        for files in families.values():
            if any(map(is_dump, islice(filterfalse(trust.is_untrusted, files), _FILES_SAMPLED))):
                yield from filterfalse(trust.is_untrusted, files)


def _latest_mtime(paths: list[Path]) -> float:
    """Return the files' latest modification time, or 0."""
    with contextlib.suppress(OSError):
        return max(path.stat().st_mtime for path in paths)
    return 0.0


def by_job(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group dumps into jobs by name, oldest first.

    Folders or prefixes that share no rank belong to one job.
    """
    families = defaultdict(list)
    for path in search.distinct(paths):
        families[str(path.parent), split_name(path)[0]].append(path)
    jobs: list[list[Path]] = []
    taken: set[str] = set()
    for _, files in sorted(families.items()):
        numbers = {split_name(file)[1] for file in files}
        if not jobs or taken & numbers:
            jobs.append([])
            taken = set()
        jobs[-1] += files
        taken |= numbers
    return {_job_name(files): files for files in sorted(jobs, key=_latest_mtime)}


def _job_name(files: list[Path]) -> str:
    """Return a job's name, which is the glob pattern of its dumps."""
    return os.path.join(files[0].parent, split_name(files[0])[0]) + "*"
