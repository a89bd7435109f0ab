"""`strict`: each call is compared with the other ranks' before the backend sees it.

A rank adds its call to those already posted for that position, and refuses to go on if any
differs. Since the later of two ranks always sees the earlier, a mismatched pair never meets in the
backend, and nobody has to wait: asynchronous code keeps its order.
"""

import time
from collections.abc import Callable

from safe_dist._diagnose.mismatch import compatible
from safe_dist._model import codec
from safe_dist._model.calls import NONE, Operation
from safe_dist._store.client import StoreClient
from safe_dist._trace.pending import Call

_KEPT = 256
_POSTS_PER_KEY = 32
"""Deleting a key costs a round trip, so a small group's positions share one."""
_PATIENCE = 2.0
_FOR_A_RETRACTION = 0.2
_RETRACTED = b"retracted"
"""In place of a rank: a backend refused this call, so it takes no position on any rank."""


class _Position:
    """Where the posts for one position of a group are kept."""

    def __init__(self, run: str, call: Call) -> None:
        trace = call.description.trace
        shared_by = max(_POSTS_PER_KEY // len(trace.members), 1)
        number, slot = divmod(call.position, shared_by)
        self.key, self._mark = f"{run}/strict/{trace.name}/{number}", b"\n%d " % slot
        old = number - _KEPT // shared_by
        self.old_key = f"{run}/strict/{trace.name}/{old}" if old >= 0 and not slot else ""

    def post(self, client: StoreClient, name: bytes, text: bytes) -> bytes:
        return client.append_and_read(self.key, b"%s%s %s" % (self._mark, name, text))

    def posts(self, value: bytes) -> list[tuple[bytes, bytes]]:
        lines = (rest.partition(b"\n")[0] for rest in value.split(self._mark)[1:])
        return [line.partition(b" ")[::2] for line in lines]


def _clash(members: tuple[int, ...], posts: list[tuple[bytes, bytes]]) -> bool:
    calls = {
        int(name): operation
        for name, text in posts
        if name.isdigit() and (operation := codec.decode_or_none(Operation, text))
    }
    return not compatible(members, calls)


def agrees(
    client: StoreClient, run: str, call: Call, synchronous: bool, stop: Callable[[], object]
) -> bool:
    what, trace, position = call.description, call.description.trace, _Position(run, call)
    if what.posted is None:
        what.posted = codec.dumps(what.operation._replace(shape=())).encode()
    me, began, pause = b"%d" % trace.members[trace.index], time.monotonic(), 0.00005
    value = position.post(client, me, what.posted)
    # These return before every rank has begun, so a latecomer's refusal would come too late. The
    # wait is bounded, because correct code can depend on their returning.
    waits = synchronous and (trace.on_device or what.operation.root != NONE)
    clashed_at = None
    while True:
        posts, now = position.posts(value), time.monotonic()
        if retracted := {text for name, text in posts if name == _RETRACTED}:
            if what.posted in retracted:
                return True
            posts = [post for post in posts if post[1] not in retracted]
        unlike = what.operation.sends or any(text != what.posted for _, text in posts)
        if unlike and _clash(trace.members, posts):
            clashed_at = clashed_at or now
            if now - clashed_at >= _FOR_A_RETRACTION:
                return False
        elif len(posts) >= len(trace.members) or now - began >= _PATIENCE * waits or stop():
            break
        time.sleep(pause)
        pause, value = min(2 * pause, 0.02), client.read([position.key])[0]
    # Everyone has reached this position, so nobody still reads one that far back.
    if position.old_key and len(posts) == len(trace.members) and posts[-1][0] == me:
        client.delete(position.old_key)
    return True


def retract(client: StoreClient, run: str, call: Call) -> None:
    if call.description.posted:
        _Position(run, call).post(client, _RETRACTED, call.description.posted)
