"""A group's ranks meet over the store, on the CPU, while the watchdog keeps the time."""

import contextlib
import itertools
import os
import sys
import time
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from safe_dist._compat import c10d
from safe_dist._errors import DistributedError
from safe_dist._model.durations import spell
from safe_dist._model.finding import Diagnosis
from safe_dist._report.publisher import Publisher, new_run_name
from safe_dist._runtime.session import Session
from safe_dist._settings import resolve
from safe_dist._store.client import StoreClient, TorchClient
from safe_dist._trace.groups import GroupTrace
from safe_dist._trace.recorder import Current

_CHUNK = 4 << 20  # TCPStore refuses a value over 8 MiB.
_FOR_THE_ROLL = 600.0
_unwatched: weakref.WeakKeyDictionary[Any, tuple[str, Iterator[int]]] = weakref.WeakKeyDictionary()


class AbandonedError(ConnectionError):
    """The store, or safe_dist on one of the ranks, has gone."""


def is_alone(group: Any) -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1


def is_outside(group: Any) -> bool:
    return dist.is_initialized() and dist.get_rank(group) < 0


def fail(diagnosis: Diagnosis) -> None:
    """Raises, unless `on_error` is `warn`."""
    if session := Session.current:
        return session.fail(diagnosis)
    settings = resolve({}, os.environ)
    name = f"{uuid.uuid5(uuid.NAMESPACE_OID, diagnosis.summary).hex[:8]}-{int(time.time() / 30)}"
    finding, _ = Publisher(new_run_name(), settings.report_dir, name).publish(diagnosis, "error")
    if settings.on_error != "warn":
        raise DistributedError(finding)


def _trace(session: Session, group: Any) -> GroupTrace | None:
    traces = session.recorder.traces.adopt(group)
    if isinstance(traces, dict):
        return min(traces.values(), key=lambda trace: trace.number)
    return traces


class StoreCollectives:
    def __init__(self, group: Any, kind: str, limit: float, *, optional: bool = False) -> None:
        """`limit` applies where no watchdog runs. An optional meeting ends with the watching."""
        group = dist.group.WORLD if group is None else group
        self.members, self.index = c10d.members(group), dist.get_rank(group)
        self._limit, self._optional, self._kind = limit, optional, kind
        self.session = session = Session.current
        if session and not optional:
            # Every rank calls a guard, so every rank has safe_dist and the roll call will end.
            session.settled.wait(_FOR_THE_ROLL)
        self._trace = _trace(session, group) if session else None
        if session and self._trace and (session.run or optional):
            key = self._trace.name, kind
            session.meetings[key] = number = session.meetings.get(key, 0) + 1
            self._name = f"{self._trace.name}/{kind}/{number}"
            self.client: StoreClient = session.client
            return
        self.session = None
        if group not in _unwatched:
            # The store may hold an earlier attempt's keys.
            token = [uuid.uuid4().hex]
            dist.broadcast_object_list(token, self.members[0], group)
            _unwatched[group] = token[0], itertools.count()
        self._name = f"{_unwatched[group][0]}/{next(_unwatched[group][1])}"
        self.client = TorchClient(c10d.group_store(group))

    def key(self, name: str) -> str:
        return f"{self.session.run if self.session else ''}/meeting/{self._name}/{name}"

    @contextlib.contextmanager
    def traced(self, name: str) -> Iterator[None]:
        """Takes a position in the group's sequence, so a rank that stays away is diagnosed."""
        recorder = self.session.recorder if self.session else None
        if recorder is None or self._trace is None or Current.recorder is not recorder:
            yield
        else:
            with recorder.blocking(self._trace, name, sys._getframe()):
                yield

    def _pauses(self) -> Iterator[None]:
        started, session = time.monotonic(), self.session
        while True:
            yield
            waited = time.monotonic() - started
            if session and session.error:
                session.raise_error()
            timed = session and session.watching and session.settings.on_error != "warn"
            lost = session and (
                session.closed or (session.watchdog and session.watchdog.store_lost)
            )
            if lost or (self._optional and session and not session.watching):
                raise AbandonedError(
                    f"safe-dist: {self._kind} lost its connection to the job's store"
                )
            if self._optional and session and session.warned_of_an_error():
                raise AbandonedError("the ranks are already out of step")
            if not timed and waited > self._limit:
                raise TimeoutError(f"safe-dist: {self._kind} timed out after {spell(self._limit)}")
            time.sleep(min(max(waited / 8, 0.0005), 0.1) + len(self.members) / 8192)

    def send(self, name: str, data: bytes) -> None:
        starts = range(0, len(data), _CHUNK)
        if len(starts) > 1:
            for index, start in enumerate(starts):
                self.client.put({self.key(f"{name}.{index}"): data[start : start + _CHUNK]})
        self.client.put(
            {self.key(name): b"%d " % len(starts) + (data if len(starts) == 1 else b"")}
        )

    def receive(self, name: str) -> bytes:
        value = next(v for _ in self._pauses() if (v := self.client.peek(self.key(name))))
        count, _, data = value.partition(b" ")
        chunks = range(int(count) if int(count) > 1 else 0)
        return data + b"".join(self.client.peek(self.key(f"{name}.{index}")) for index in chunks)

    def discard(self, name: str) -> None:
        count = int(self.client.peek(self.key(name)).partition(b" ")[0] or 0)
        for key in (name, *(f"{name}.{index}" for index in range(count if count > 1 else 0))):
            self.client.delete(self.key(key))

    def sign(self, name: str, text: str = "") -> None:
        self.client.append(self.key(name), f"{self.members[self.index]} {text}\n")

    def signatures(self, name: str, count: int) -> dict[int, str]:
        """Waits for that many, and removes the list."""
        for _ in self._pauses():
            lines = self.client.peek(self.key(name)).decode().split("\n")[:-1]
            if len(lines) >= count:
                break
        self.client.delete(self.key(name))
        return {int(rank): text for rank, _, text in (line.partition(" ") for line in lines)}

    def hand_out(self, name: str, data: bytes, readers: int) -> None:
        """Stays until all have read it, since this rank may host the store."""
        self.send(name, data)
        self.signatures(f"{name}-read", readers)
        self.discard(name)

    def take(self, name: str) -> bytes:
        data = self.receive(name)
        self.sign(f"{name}-read")
        return data
