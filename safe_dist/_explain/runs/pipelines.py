"""Find a pipeline's stages and micro-batches, and pair each send with its receive."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safe_dist._model.calls import Record
from safe_dist._model.ranks import list_ranks
from safe_dist._model.serves import micro_batches_of, stages_of
from safe_dist._model.snapshot import Snapshot


class MessageKey(NamedTuple):
    """Identifies a message. A send and its receive have the same key."""

    group: str
    members: str
    source: int
    target: int
    tag: int
    position: int


def keyed_messages(
    snapshot: Snapshot, calls: Iterable[Record]
) -> Iterator[tuple[MessageKey, Record]]:
    """Yield each send and receive that can be paired, with its key.

    A receive from any rank takes a message out of turn, so no receive on its tag gets a key.
    """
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
    """Return a label such as `stages 0, 4` for the calls, or "" for a hand-written pipeline."""
    served = {call.serves for call in calls}
    found = {stage for serves in served for stage in stages_of(serves)}
    return f"{'stage' if len(found) == 1 else 'stages'} {list_ranks(found)}" if found else ""


def micro_batch(call: Record) -> str:
    """Return the numbers of the micro-batches that a call carries, as text."""
    return ", ".join(map(str, micro_batches_of(call.serves)))
