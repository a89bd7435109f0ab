"""This module finds what makes a pipeline readable: its stages, and each send's receive."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safe_dist._model.calls import NONE, Record
from safe_dist._model.ranks import list_ranks
from safe_dist._model.snapshot import Snapshot

_STAGE = re.compile(r"pipeline stage (\d{1,9})")
_MICRO_BATCH = re.compile(r"micro-batch (\d{1,9})")


class MessageKey(NamedTuple):
    """A send and its receive have the same key."""

    group: str
    members: str
    source: int
    target: int
    tag: int
    position: int


def keyed_messages(
    snapshot: Snapshot, calls: Iterable[Record]
) -> Iterator[tuple[MessageKey, Record]]:
    """A receive from any rank takes a message out of turn, so its neighbours get no key either."""
    members = {state.name: state.members for state in snapshot.groups}
    wildcards = {
        (state.name, name.rpartition(":")[2])
        for state in snapshot.groups
        for name, _ in state.messages
        if name.startswith(f"recv:{NONE}:")
    }
    for call in calls:
        message = call.operation
        if not (message.is_message and call.position and call.group in members):
            continue
        if message.name == "send":
            ends = snapshot.rank, message.peer
        elif (call.group, str(message.tag)) in wildcards:
            continue
        else:
            ends = message.peer, snapshot.rank
        yield MessageKey(call.group, members[call.group], *ends, message.tag, call.position), call


def stages(calls: Iterable[Record]) -> str:
    """A pipeline that is written by hand has none, and goes by its ranks."""
    served = {call.serves for call in calls}
    found = {int(number) for text in served for number in _STAGE.findall(text)}
    return f"{'stage' if len(found) == 1 else 'stages'} {list_ranks(found)}" if found else ""


def micro_batch(call: Record) -> str:
    return ", ".join(_MICRO_BATCH.findall(call.serves))
