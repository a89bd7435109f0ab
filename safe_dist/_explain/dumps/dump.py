"""This module reads one rank's dump, and undoes what is peculiar to the recorder."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from safe_dist._explain.dumps import plain
from safe_dist._explain.dumps.entries import (
    COMPLETED,
    SCHEDULED,
    Call,
    EntryReader,
    listed,
    text,
    whole_number,
)
from safe_dist._explain.dumps.operations import COALESCED, in_parts
from safe_dist._model.calls import NONE
from safe_dist._model.codec import UnreadableError, parse
from safe_dist._model.ranks import pack

MOST_ENTRIES = 5000
LARGEST_WORLD = 1 << 17
_MOST_GROUPS = 1024
_MOST_MEMBERS = 1 << 22
DEFAULT = "default_pg"
_COUNTS_BATCHES = re.compile(r"2\.[0-4]")
"""In these versions of the format, a batch of messages may have taken a collective's number."""


class GroupInfo(NamedTuple):
    description: str
    members: str = ""
    """The members are packed. gloo's recorder lists none."""
    shifted: bool = False
    """Batches of messages took an unknown number of the collectives' positions."""


class Dump(NamedTuple):
    calls: list[Call]
    groups: dict[str, GroupInfo]
    world: int
    """The job had at least so many ranks."""
    whole: bool
    """No older or finished call was left out."""
    written: float
    """This is the file's time, which a copy may have made later."""


@lru_cache(maxsize=64)
def _members(ranks: str) -> tuple[str, int, int]:
    """The packed ranks come with their number, and the size of a job that has them."""
    members = list(map(whole_number, listed(parse(ranks))))
    if max(len(members), *members, 0) >= LARGEST_WORLD:
        raise UnreadableError(f"it names over {LARGEST_WORLD:,} ranks, which is past the limit")
    return pack(members), len(members), max(members, default=-1) + 1


def _groups(config: dict[str, Any]) -> tuple[dict[str, GroupInfo], int]:
    groups = {}
    world = 0
    in_all = 0
    for name, info in config.items():
        members, count, size = _members(info["ranks"])
        groups[text(name)] = GroupInfo(text(info["desc"]), members)
        world = max(world, size)
        in_all += count
        if in_all > _MOST_MEMBERS:
            raise UnreadableError(f"its groups have over {_MOST_MEMBERS:,} members in all")
    # gloo records its members before the group has a name.
    groups.pop("", None)
    return groups, world


def _folded(calls: list[Call], whole: bool) -> Iterator[Call]:
    """The parts of a coalesced call never leave `scheduled`: a last entry speaks for them all."""
    run: list[Call] = []
    at_the_start = not whole
    for call in calls:
        if run and (run[0].sequence, run[0].batches) != (call.sequence, call.batches):
            yield from run
            run = []
            at_the_start = False
        if call.operation.name.endswith(COALESCED) and not call.operation.dtype:
            if run and run[0].operation.is_message:
                for part in run:
                    yield part._replace(ended=call.ended, state=call.state, serial=call.serial)
            elif not at_the_start or not call.ended:
                name = call.operation.name.removesuffix(COALESCED).rstrip("_")
                name = name or (run[0].operation.name if run else "")
                yield call._replace(operation=in_parts(name, [part.operation for part in run]))
            run = []
        elif call.state == SCHEDULED:
            run.append(call)
            continue
        else:
            yield from (*run, call)
            run = []
        at_the_start = False
    yield from run


def _renumbered(calls: list[Call], whole: bool) -> tuple[list[Call], bool]:
    """This takes batches out of the collectives' numbers, and says whether there were any."""
    taken = 0
    previous = 0 if whole else calls[0].sequence
    renumbered = []
    for call in calls:
        taken += call.operation.is_message and call.sequence == previous + 1
        previous = call.sequence
        renumbered.append(call._replace(sequence=call.sequence - taken))
    return renumbered, taken > 0


def _settled(calls: list[Call]) -> list[Call]:
    """A group's collectives run in order on a device, whatever an entry has yet to discover."""
    finished = (c for c in calls if c.state == COMPLETED and not c.operation.is_message)
    last = max((call.sequence for call in finished), default=0)
    return [
        call._replace(state=COMPLETED, ended=call.started)
        if call.sequence < last and not (call.ended or call.operation.is_message)
        else call
        for call in calls
    ]


def _has_caught_up(status: Any) -> bool:
    return (
        bool(status) and status["last_enqueued_collective"] == status["last_completed_collective"]
    )


def _read(data: dict[str, Any], written: float) -> Dump:
    groups, world = _groups(data.get("pg_config", {}))
    statuses = data.get("pg_status", {})
    entries = listed(data.get("entries", []))[-MOST_ENTRIES:]
    numbers = [entry.get("record_id", index) for index, entry in enumerate(entries)]
    whole = numbers == list(range(len(entries))) and bool(entries or not statuses)
    reader = EntryReader()
    by_group: dict[str, list[Call]] = {}
    identities: dict[str, str] = {}
    for serial, entry in enumerate(entries, 1):
        call = reader.read(entry, serial)
        groups.setdefault(call.group, GroupInfo(text(entry["process_group"][-1])))
        identity = str(whole_number(entry.get("pg_id", 0)))
        # A second init_process_group uses the same names again.
        if identities.get(call.group) != identity:
            identities[call.group] = identity
            by_group[call.group] = []
        if not call.operation.is_message or call.operation.peer != NONE:
            by_group[call.group].append(call)
    if len(groups) > _MOST_GROUPS:
        raise UnreadableError(f"it has over {_MOST_GROUPS:,} groups, which is past the limit")
    only_active = not (whole or any(c.ended for calls in by_group.values() for c in calls))
    kept = []
    for name, calls in by_group.items():
        # With TORCH_INCLUDE_ONLY_ACTIVE, the parts of finished batches are all that is left.
        if not calls or (only_active and _has_caught_up(statuses.get(identities[name]))):
            continue
        if _COUNTS_BATCHES.fullmatch(text(data.get("version", ""))):
            calls, shifted = _renumbered(calls, whole)
            groups[name] = groups[name]._replace(shifted=shifted and not whole)
        kept += _settled(list(_folded(calls, whole)))
    return Dump(sorted(kept, key=lambda call: call.serial), groups, world, whole, written)


def read_dump(content: bytes, written: float) -> Dump:
    data = plain.load(content)
    if not isinstance(data, dict) or not {"entries", "pg_config"} & data.keys():
        raise UnreadableError("it is not a Flight Recorder dump")
    try:
        return _read(data, written)
    except UnreadableError:
        raise
    except KeyError as error:
        raise UnreadableError(f"it lacks {error}, which torch 2.4 and later write") from None
    except (AttributeError, IndexError, TypeError, ValueError, OverflowError) as error:
        raise UnreadableError(f"it is not laid out as torch writes it: {error}") from None
