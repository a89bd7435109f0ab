"""Compare each call with the other ranks' before the backend sees it, under `strict`.

A rank adds its call to those already posted for that position, and refuses to go on if any differs.
Since the later of two ranks always sees the earlier, a mismatched pair never meets in the backend,
and nobody has to wait: asynchronous code keeps its order. Every rank reads every post, so a large
group uses `strict_large` instead.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from safe_dist._faults import tolerate
from safe_dist._model import codec
from safe_dist._model.calls import NONE, Operation
from safe_dist._model.protocol import verdict_within
from safe_dist._rank.guards.strict_large import LargeGroupPosition, post_for
from safe_dist._rank.stop.raiser import Raiser
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.trace.pending import Call
from safe_dist._store.client import StoreClient

_FEW = 64
"""The most ranks in a small group."""
_KEPT = 256
"""The number of positions whose posts stay in the store."""
_POSTS_PER_KEY = 32
"""Deleting a key costs a round trip, so a small group's positions share one."""
_RETRACTION_TIMEOUT_S = 0.2
_RETRACTED = b"retracted"
"""Posted in place of a rank for a call that the backend refused, which takes no position."""


class _Post(NamedTuple):
    name: bytes
    text: bytes


class _Position:
    """The store's key for one position of a small group, and the posts in it."""

    def __init__(self, run: str, call: Call) -> None:
        trace = call.description.trace
        shared_by = max(_POSTS_PER_KEY // len(trace.members), 1)
        number, slot = divmod(call.position, shared_by)
        self.key = f"{run}/strict/{trace.name}/{number}"
        self._mark = b"\n%d " % slot
        old = number - _KEPT // shared_by
        self.old_key = f"{run}/strict/{trace.name}/{old}" if old >= 0 and not slot else ""

    def post(self, client: StoreClient, name: bytes, text: bytes) -> bytes:
        """Append a post, and return the key's whole value."""
        client.append(self.key, b"%s%s %s" % (self._mark, name, text))
        return client.read([self.key])[0]

    def posts(self, value: bytes) -> list[_Post]:
        """Return this position's posts from the key's value."""
        lines = (rest.partition(b"\n")[0] for rest in value.split(self._mark)[1:])
        return [_Post(*line.partition(b" ")[::2]) for line in dict.fromkeys(lines)]


def _clash(members: tuple[int, ...], posts: list[_Post]) -> bool:
    """Return whether the posted calls are incompatible."""
    from safe_dist._diagnose.rules.mismatch import compatible

    calls = {
        int(name): operation
        for name, text in posts
        if name.isdigit() and (operation := codec.decode_or_none(Operation, text))
    }
    return not compatible(members, calls)


def _peer_timeout(call: Call, synchronous: bool) -> float:
    """Return how many seconds a call waits for the other ranks' posts.

    Some calls return before every rank has begun, so a late rank's refusal would come too late. The
    wait is bounded, because correct code can depend on their returning.
    """
    what = call.description
    waits = synchronous and (what.trace.on_device or what.operation.root != NONE)
    return 1 + verdict_within(len(what.trace.members)) if waits else 0


def _large_group_position(client: StoreClient, run: str, call: Call) -> LargeGroupPosition | None:
    """Return the call's position if its group is large, and else None."""
    trace = call.description.trace
    if (members := len(trace.members)) <= _FEW:
        return None
    return LargeGroupPosition(client, f"{run}/strict/{trace.name}", call.position, members)


def _agrees(
    client: StoreClient, run: str, call: Call, synchronous: bool, stop: Callable[[], object]
) -> bool:
    """Post a call, and return whether it agrees with the other ranks'. `stop` ends a wait."""
    what = call.description
    peer_timeout = _peer_timeout(call, synchronous)
    if not (position := _large_group_position(client, run, call)):
        return _agrees_in_small_group(client, run, call, peer_timeout, stop)
    what.posted = what.posted or post_for(what.operation)
    return position.agrees(
        what.posted,
        peer_timeout=peer_timeout,
        retraction_timeout=_RETRACTION_TIMEOUT_S,
        positions_kept=_KEPT,
        stop=stop,
    )


def _agrees_in_small_group(
    client: StoreClient, run: str, call: Call, peer_timeout: float, stop: Callable[[], object]
) -> bool:
    what = call.description
    trace = what.trace
    position = _Position(run, call)
    if what.posted is None:
        what.posted = codec.dumps(what.operation._replace(shape=())).encode()
    me = b"%d" % trace.members[trace.index]
    began = time.monotonic()
    pause = 0.00005
    value = position.post(client, me, what.posted)
    clashed_at = None
    while True:
        posts = position.posts(value)
        now = time.monotonic()
        if retracted := {text for name, text in posts if name == _RETRACTED}:
            if what.posted in retracted:
                return True
            posts = [post for post in posts if post.text not in retracted]
        unlike = what.operation.sends or any(text != what.posted for _, text in posts)
        if unlike and _clash(trace.members, posts):
            clashed_at = clashed_at or now
            if now - clashed_at >= _RETRACTION_TIMEOUT_S:
                return False
        elif len(posts) >= len(trace.members) or now - began >= peer_timeout or stop():
            break
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
        value = client.read([position.key])[0]
    # Everyone has reached this position, so nobody still reads one that far back.
    if position.old_key and len(posts) == len(trace.members) and posts[-1].name == me:
        client.delete(position.old_key)
    return True


class StrictCheck:
    """The tap's hooks under `strict`. The threads that make calls share only the client."""

    def __init__(self, client: StoreClient, stopper: Stopper, raiser: Raiser) -> None:
        self._client = client
        self._stopper = stopper
        self._raiser = raiser
        self._run = ""
        self._insist: Callable[[], None] = lambda: None

    def start(self, run: str, insist: Callable[[], None]) -> None:
        """Start comparing, now that every rank is known to have `strict` on.

        `insist` asks the monitor to examine a mismatch.
        """
        self._insist = insist
        self._run = run

    def _applies(self, call: Call) -> bool:
        what = call.description
        watched = self._run and self._stopper.to_monitor and not self._stopper.warned_of_an_error
        return bool(watched) and what.trace.compared and not what.is_message

    def compare_first(self, call: Call, synchronous: bool) -> None:
        """Compare a call with the other ranks', and fail it if they differ."""
        stopper = self._stopper
        agrees = True
        if self._applies(call):
            # Without the store the call goes ahead.
            with tolerate("comparing a call beforehand", OSError, RuntimeError, ValueError):
                agrees = _agrees(self._client, self._run, call, synchronous, lambda: stopper.fatal)
        if not agrees:
            from safe_dist._diagnose.wording.guards import refused_call

            call.wait_begins()
            call.accepted()
            self._insist()
            trace = call.description.trace
            refusal = refused_call(trace.members[trace.index], call.record())
            self._raiser.fail_unless_told_better(refusal)
            call.wait_ends()
        elif stopper.fatal:
            self._raiser.raise_if_doomed(call)

    def retract(self, call: Call) -> None:
        """Withdraw the post of a call that the backend has refused."""
        if self._applies(call) and (posted := call.description.posted):
            with tolerate("retracting a call", OSError, RuntimeError):
                if position := _large_group_position(self._client, self._run, call):
                    position.retract(posted)
                else:
                    _Position(self._run, call).post(self._client, _RETRACTED, posted)
