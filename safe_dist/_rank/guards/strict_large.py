"""Compare each call with the first that was posted for its position: `strict` in a large group.

Ranks that all agree with the first agree with each other, so none has to read the others' posts.
"""

import itertools
import time
from collections.abc import Callable

from safe_dist._model import codec
from safe_dist._model.calls import Operation
from safe_dist._model.digest import fingerprint
from safe_dist._store import polling
from safe_dist._store.client import StoreClient

_ALL_AGREE = b"agree"
_ONE_DIFFERS = b"differs"


def post_for(operation: Operation) -> bytes:
    """Encode an operation in a size that does not grow with the group.

    An all-to-all's splits are left out, for the monitor to compare.
    """
    parts = (fingerprint(operation.parts),) if operation.parts else ()
    return codec.dumps(operation._replace(shape=(), parts=parts, sends=(), receives=())).encode()


def _alike(one: bytes, other: bytes) -> bool:
    if one == other:
        return True
    from safe_dist._diagnose.rules.mismatch import compatible

    return compatible((0, 1), {0: codec.decode(Operation, one), 1: codec.decode(Operation, other)})


class LargeGroupPosition:
    """The store's keys for one position of a large group. One thread uses it, for one call."""

    def __init__(self, client: StoreClient, group_key: str, position: int, members: int) -> None:
        self._client = client
        self._group_key = group_key
        self._position = position
        self._members = members

    def _key(self, name: str, back: int = 0) -> str:
        return f"{self._group_key}/{self._position - back}/{name}"

    def _retraction(self, post: bytes) -> str:
        return self._key(f"retracted-{fingerprint(post):x}")

    def _await(self, key: str, timeout: float, stop: Callable[[], object]) -> bytes:
        """Poll a key, and return its value, or b"" after the timeout or once `stop` is true."""
        deadline = time.monotonic() + timeout
        gap = polling.gap(self._members)
        pause = gap / 16
        while not (value := self._client.peek(key)) and not stop():
            if (left := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(pause, left))
            pause = min(2 * pause, max(gap, 0.02))
        return value

    def retract(self, post: bytes) -> None:
        self._client.put({self._retraction(post): post})

    def agrees(
        self,
        post: bytes,
        *,
        peer_timeout: float,
        retraction_timeout: float,
        positions_kept: int,
        stop: Callable[[], object],
    ) -> bool:
        """Post a call, and return whether it agrees with the first for this position.

        Each call that the backend refused at this position has used up one attempt.
        """
        client = self._client
        for attempt in itertools.count():
            if _alike(first := client.put_first(self._key(f"first-{attempt}"), post), post):
                break
            if not self._await(self._retraction(first), retraction_timeout, bool):
                client.put({self._key(f"outcome-{attempt}"): _ONE_DIFFERS})
                return False
        outcome = self._key(f"outcome-{attempt}")
        if client.count(self._key(f"came-{attempt}"), 1) != self._members:
            return not peer_timeout or self._await(outcome, peer_timeout, stop) != _ONE_DIFFERS
        client.put({outcome: _ALL_AGREE})
        # Everyone has reached this position, so nobody still reads one that far back.
        if self._position > positions_kept:
            for name in ("first-0", "came-0", "outcome-0"):
                client.delete(self._key(name, back=positions_kept))
        return True
