"""Let the ranks decide together, and hand each other files where they share no folder."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from safe_dist._rank.guards import context
from safe_dist._rank.guards.sections import section
from safe_dist._rank.guards.store_collectives import StoreCollectives, is_alone
from safe_dist._rank.rescue import codec
from safe_dist._rank.torch_api import c10d

_CHUNK_BYTES = 64 << 20


def rank() -> int:
    return 0 if is_alone(None) else dist.get_rank()


def world() -> int:
    return 1 if is_alone(None) else dist.get_world_size()


def agree(mine: Any, decide: Callable[[list[Any]], Any] = list) -> Any:
    """Return on every rank what `decide` makes of all the ranks' values, in rank order.

    It goes through the store, so it needs no GPU, and a rank that is loading may take its time.
    """
    if is_alone(None):
        return decide([mine])
    ranks = StoreCollectives(None, "rescue", context.settings().section_timeout.total_seconds())
    with section("rescue"), ranks.traced("rescue"):
        decision = None
        if texts := ranks.gather("values", codec.dumps(mine).hex()):
            values = [codec.loads(bytes.fromhex(texts[member])) for member in ranks.members]
            decision = codec.dumps(decide(values))
        return codec.loads(ranks.broadcast("decision", decision))


def alike(mine: str) -> list[int]:
    """Return the ranks that pass an equal value, this one included."""
    classes = agree(mine, _classes)
    return [other for other, first in enumerate(classes) if first == classes[rank()]]


def _classes(values: list[str]) -> list[int]:
    firsts: dict[str, int] = {}
    return [firsts.setdefault(value, index) for index, value in enumerate(values)]


def leads(folder: Path) -> bool:
    """Return whether this is the first of the ranks on this machine that have this folder."""
    return alike(_identity(folder))[0] == rank()


def _identity(folder: Path) -> str:
    status = folder.stat()
    return f"{socket.gethostname()} {status.st_dev} {status.st_ino}"


def fetch(root: str | os.PathLike[str], names: Iterable[str]) -> None:
    """Copy each file `root/name` that this rank lacks from a rank that has it, if any has."""
    folder = Path(root)
    lacking = [name for name in names if not (folder / name).exists()]
    if not (wanted := agree(lacking, lambda lists: sorted(set().union(*lists)))):
        return
    held = {name: (folder / name).stat().st_size for name in wanted if (folder / name).is_file()}
    folder.mkdir(parents=True, exist_ok=True)
    with section("copying a rescue"):
        for name, source, size, writers in agree((held, lacking, _identity(folder)), _transfers):
            _copy(folder / name, source, size, writes=rank() in writers)
    agree(None)


def _transfers(reports: list[Any]) -> list[tuple[str, int, int, list[int]]]:
    """Choose a sender for each file, and one writer for each folder that lacks it."""
    sources: dict[str, tuple[int, int]] = {}
    writers: dict[str, dict[Any, int]] = {}
    for member, (held, lacking, place) in enumerate(reports):
        for name, size in held.items():
            sources.setdefault(name, (member, size))
        for name in lacking:
            writers.setdefault(name, {}).setdefault(place, member)
    return [(name, *source, list(writers[name].values())) for name, source in sources.items()]


def _copy(path: Path, source: int, size: int, *, writes: bool) -> None:
    where = c10d.collective_device(dist.group.WORLD)
    draft = path.with_name(f"{path.name}.{rank()}.draft")
    with contextlib.ExitStack() as files:
        if writes:
            path.parent.mkdir(parents=True, exist_ok=True)
        sent = files.enter_context(path.open("rb")) if rank() == source else None
        received = files.enter_context(draft.open("wb")) if writes else None
        for start in range(0, size, _CHUNK_BYTES):
            length = min(size - start, _CHUNK_BYTES)
            chunk = codec.tensor_of(sent.read(length) if sent else bytes(length)).to(where)
            dist.broadcast(chunk, source)
            if received:
                received.write(codec.bytes_of(chunk))
    if writes:
        draft.replace(path)
