"""Under `strict`, each call is compared with the other ranks' before the backend sees it.

A rank adds its call to those already posted for that position, and refuses to go on if any
differs. Since the later of two ranks always sees the earlier, a mismatched pair never meets in the
backend, and nobody has to wait: asynchronous code keeps its order. Every rank reads
every post, so a larger group goes by `strict_in_a_crowd`.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from safe_dist._faults import tolerate
from safe_dist._model import codec
from safe_dist._model.calls import NONE, Operation
from safe_dist._model.protocol import verdict_within
from safe_dist._rank.guards.strict_large import CrowdPosition, post_for
from safe_dist._rank.stop.raiser import Raiser
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.trace.pending import Call
from safe_dist._store.client import StoreClient

_FEW = 64
_KEPT = 256
_POSTS_PER_KEY = 32
"""Deleting a key costs a round trip, so a small group's positions share one."""
_FOR_A_RETRACTION = 0.2
_RETRACTED = b"retracted"
"""This stands in place of a rank where a backend refused the call, so it takes no position."""


class _Post(NamedTuple):
    name: bytes
    text: bytes


class _Position:
    """The posts for one position of a group are kept here."""

    def __init__(self, run: str, call: Call) -> None:
        trace = call.description.trace
        shared_by = max(_POSTS_PER_KEY // len(trace.members), 1)
        number, slot = divmod(call.position, shared_by)
        self.key = f"{run}/strict/{trace.name}/{number}"
        self._mark = b"\n%d " % slot
        old = number - _KEPT // shared_by
        self.old_key = f"{run}/strict/{trace.name}/{old}" if old >= 0 and not slot else ""

    def post(self, client: StoreClient, name: bytes, text: bytes) -> bytes:
        client.append(self.key, b"%s%s %s" % (self._mark, name, text))
        return client.read([self.key])[0]

    def posts(self, value: bytes) -> list[_Post]:
        lines = (rest.partition(b"\n")[0] for rest in value.split(self._mark)[1:])
        return [_Post(*line.partition(b" ")[::2]) for line in dict.fromkeys(lines)]


def _clash(members: tuple[int, ...], posts: list[_Post]) -> bool:
    from safe_dist._diagnose.rules.mismatch import compatible

    calls = {
        int(name): operation
        for name, text in posts
        if name.isdigit() and (operation := codec.decode_or_none(Operation, text))
    }
    return not compatible(members, calls)


def _patience(call: Call, synchronous: bool) -> float:
    """Some calls return before every rank has begun, so a latecomer's refusal would come too late.

    The wait is bounded, because correct code can depend on their returning.
    """
    what = call.description
    waits = synchronous and (what.trace.on_device or what.operation.root != NONE)
    return 1 + verdict_within(len(what.trace.members)) if waits else 0


def _in_a_crowd(client: StoreClient, run: str, call: Call) -> CrowdPosition | None:
    trace = call.description.trace
    if (members := len(trace.members)) <= _FEW:
        return None
    return CrowdPosition(client, f"{run}/strict/{trace.name}", call.position, members)


def _agrees(
    client: StoreClient, run: str, call: Call, synchronous: bool, stop: Callable[[], object]
) -> bool:
    what = call.description
    patience = _patience(call, synchronous)
    if not (position := _in_a_crowd(client, run, call)):
        return _agrees_with_each(client, run, call, patience, stop)
    what.posted = what.posted or post_for(what.operation)
    return position.agrees(
        what.posted,
        for_the_others=patience,
        for_a_retraction=_FOR_A_RETRACTION,
        kept=_KEPT,
        stop=stop,
    )


def _agrees_with_each(
    client: StoreClient, run: str, call: Call, patience: float, stop: Callable[[], object]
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
            if now - clashed_at >= _FOR_A_RETRACTION:
                return False
        elif len(posts) >= len(trace.members) or now - began >= patience or stop():
            break
        time.sleep(pause)
        pause = min(2 * pause, 0.02)
        value = client.read([position.key])[0]
    # Everyone has reached this position, so nobody still reads one that far back.
    if position.old_key and len(posts) == len(trace.members) and posts[-1].name == me:
        client.delete(position.old_key)
    return True


class StrictCheck:
    """The threads that make calls use this. They share only the client."""

    def __init__(self, client: StoreClient, stopper: Stopper, raiser: Raiser) -> None:
        self._client = client
        self._stopper = stopper
        self._raiser = raiser
        self._run = ""
        self._insist: Callable[[], None] = lambda: None

    def start(self, run: str, insist: Callable[[], None]) -> None:
        """Every rank has `strict` on. `insist` makes the watchdog look into a mismatch."""
        self._insist = insist
        self._run = run

    def _applies(self, call: Call) -> bool:
        what = call.description
        watched = self._run and self._stopper.to_watchdog and not self._stopper.warned_of_an_error()
        return bool(watched) and what.trace.compared and not what.is_message

    def compare_first(self, call: Call, synchronous: bool) -> None:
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
        if self._applies(call) and (posted := call.description.posted):
            with tolerate("retracting a call", OSError, RuntimeError):
                if position := _in_a_crowd(self._client, self._run, call):
                    position.retract(posted)
                else:
                    _Position(self._run, call).post(self._client, _RETRACTED, posted)
