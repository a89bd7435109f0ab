"""This module finds Flight Recorder dumps, and sorts them into jobs by their names.

torch names a dump with a prefix of the user's choice and then the rank, which it does not hold.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import filterfalse, islice
from pathlib import Path

from safe_dist._cli import search, trust
from safe_dist._dumps.plain import PICKLE

_NAME = re.compile(r"(?P<prefix>.*?)(?P<number>[0-9]+)(?P<suffix>(?:\.[A-Za-z]+)*)", re.DOTALL)
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_BY_TORCH = re.compile(rf"trace_rank_[0-9]+({'|'.join(COMPRESSED)})?$")
_KEYS = re.compile(rb"pg_config|comm_lib_version|collective_seq_id|profiling_name")
_HEAD = 4096
_SAMPLED = 3


def split_name(path: Path) -> tuple[str, str, str]:
    """The parts are the prefix, the digits and the extension."""
    parts = _NAME.fullmatch(path.name)
    return (parts["prefix"], parts["number"], parts["suffix"]) if parts else (path.name, "", "")


def _head(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_HEAD)
    return b""


def is_dump(path: Path) -> bool:
    """A file that only looks like a dump is taken for one, so that it is refused with a reason."""
    head = _head(path)
    _, digits, suffix = split_name(path)
    if _BY_TORCH.search(path.name) or (head.startswith(PICKLE) and digits and not suffix):
        return True
    # JSON that Windows saved has a mark in front, and may have a zero in every other byte.
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return text.startswith((PICKLE, b"{")) and bool(_KEYS.search(text))


def named_by_torch(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    dumps = (folder / name for name in names if _BY_TORCH.search(name))
    return (dump for dump in dumps if not trust.is_planted(dump))


def dumps_under(path: Path) -> Iterator[Path]:
    """A few files speak for all that are named alike, since a data set can have millions."""
    if not path.is_dir():
        yield from filter(is_dump, [path])
        return
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not trust.is_planted(Path(folder, name)))
        families = defaultdict(list)
        for file in (Path(folder, name) for name in sorted(names)):
            prefix, digits, suffix = split_name(file)
            if digits and not search.is_ours(file):
                families[prefix, suffix].append(file)
        for files in families.values():
            if any(map(is_dump, islice(filterfalse(trust.is_planted, files), _SAMPLED))):
                yield from filterfalse(trust.is_planted, files)


def _written(paths: list[Path]) -> float:
    with contextlib.suppress(OSError):
        return max(path.stat().st_mtime for path in paths)
    return 0.0


def by_job(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The oldest job comes first. Folders or prefixes that share no rank belong to one job."""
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
    return {_name(files): files for files in sorted(jobs, key=_written)}


def _name(files: list[Path]) -> str:
    return os.path.join(files[0].parent, split_name(files[0])[0]) + "*"
