"""This module finds what makes a pipeline readable: its stages, and each send's receive."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safe_dist._model.calls import Record
from safe_dist._model.ranks import list_ranks
from safe_dist._model.serves import micro_batches_of, stages_of
from safe_dist._model.snapshot import Snapshot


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
    wildcards = {(state.name, tag) for state in snapshot.groups for tag in state.wildcard_tags}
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
    found = {stage for serves in served for stage in stages_of(serves)}
    return f"{'stage' if len(found) == 1 else 'stages'} {list_ranks(found)}" if found else ""


def micro_batch(call: Record) -> str:
    return ", ".join(map(str, micro_batches_of(call.serves)))
