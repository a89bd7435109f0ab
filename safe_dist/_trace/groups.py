"""The sequence of calls on each process group."""

import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safe_dist._compat import c10d, nccl
from safe_dist._journal.layout import RECORDS
from safe_dist._model.calls import Site
from safe_dist._model.digest import MARK_EVERY
from safe_dist._model.ranks import pack
from safe_dist._model.snapshot import GroupState
from safe_dist._settings import Settings

Head = tuple[int, int, int, int]
"""Calls, digest, sum over call sites, and all-to-all balance: replaced whole, so never torn."""

RECENT = 256
CHANNELS = 128
_DESTROYED_KEPT = 16
BACKSTOP = timedelta(days=20)
"""The backend's own limit once the watchdog keeps the real one. Its milliseconds fit 32 bits."""


class GroupTrace:
    """One group on one backend. A group with two backends has two sequences."""

    def __init__(self, number: int, name: str, members: tuple[int, ...], rank: int) -> None:
        self.number, self.name, self.members = number, name, members
        self.packed = pack(members)
        self.index = members.index(rank)
        self.label = ""
        self.head: Head = (0, 0, 0, 0)
        self.recent: list[Head] = [self.head] * RECENT
        self.marks: deque[tuple[int, int]] = deque(maxlen=RECORDS // MARK_EVERY)
        self.messages: dict[str, int] = {}
        self.uncounted = self.broken = self.extended = False
        self.connected = True
        self.all_reached = 0
        """The position of a finished call that needed every member."""
        self.created: Site | None = None
        self.destroyed: Site | None = None
        self.gpu: str | None = None
        self.torch_timeout = c10d.default_timeout(None)
        self.own_timeout = False
        self.group: Any = None
        self.backend: Any = None
        self.backend_name = ""
        self.on_device = False
        self.recorder_id: str | None = None
        self.completion_known = True

    def digest_at(self, position: int) -> int | None:
        if (head := self.recent[position % RECENT])[0] == position:
            return head[1]
        return dict(self.marks.copy()).get(position) if position % MARK_EVERY == 0 else None

    def state(self, timeout: float, marks: int, head: Head) -> GroupState:
        calls, digest, site_sum, balance = head
        return GroupState(
            self.name,
            self.packed,
            calls,
            digest,
            timeout,
            self.label,
            site_sum,
            balance,
            tuple(mark for mark in list(self.marks)[-marks:] if mark[0] <= calls),
            tuple(self.messages.copy().items()),
            self.uncounted,
            # Only a mismatch in a young group, or a report in full, has a use for this.
            self.created if marks > 1 else None,
            self.destroyed,
            self.connected or calls > 0 or bool(self.messages),
            self.broken,
            self.gpu or "",
            self.on_device,
        )


class GroupTraces:
    def __init__(self, rank: int, settings: Callable[[], Settings]) -> None:
        self.rank, self._settings = rank, settings
        self.all: tuple[GroupTrace, ...] = ()
        self.by_group: dict[int, GroupTrace | dict[str, GroupTrace]] = {}
        """By the group's id; a group with several backends has a trace for each type of device."""
        self.made = 0
        self.extend = False
        """Whether the backends' timeouts give way to the watchdog's."""
        self.default: GroupTrace | None = None
        self._count = 0
        self._extra = self._extra_until = 0.0
        self._reused: Counter[str] = Counter()

    def open(self, name: str, members: tuple[int, ...]) -> GroupTrace:
        if not name.isdecimal():
            # torch gives a name made from a group's ranks out again once that group is destroyed.
            self._reused[name] += 1
            name = f"{name}~{self._reused[name]}" if self._reused[name] > 1 else name
        self._count += 1
        trace = GroupTrace(self._count, name, members, self.rank)
        self.all += (trace,)
        return trace

    def bind(self, trace: GroupTrace, group: Any, backend: object) -> None:
        devices = c10d.device_backends(backend)
        by_backend: dict[str, GroupTrace] = {}
        # The accelerator's backend carries the training, so it gets the group's plain name.
        for device, name in sorted(devices.items(), key=lambda item: item[0] == "cpu"):
            if name in by_backend:
                continue
            own = self.open(f"{trace.name}:{name}", trace.members) if by_backend else trace
            by_backend[name] = own
            own.label, own.torch_timeout = trace.label, trace.torch_timeout
            own.own_timeout = trace.own_timeout
            own.group, own.backend_name = group, name
            own.backend = c10d.backend_of(group, device)
            own.on_device = name != "gloo" and "cpu" not in (
                d for d, backend in devices.items() if backend == name
            )
            own.recorder_id = nccl.recorder_id(own.backend) if own.on_device else None
            own.completion_known = not own.on_device
        by_device = {device: by_backend[name] for device, name in devices.items()}
        self.by_group[id(group)] = by_device if len(by_backend) > 1 else trace
        self.apply_timeouts()

    def adopt(self, group: Any) -> GroupTrace | dict[str, GroupTrace] | None:
        """For a group made before safe_dist attached, or by a route that it does not patch."""
        if id(group) not in self.by_group and c10d.is_registered(group):
            trace = self.open(c10d.group_name(group), c10d.members(group))
            trace.label = "default" if group is dist.group.WORLD else c10d.group_label(group)
            usual = c10d.default_timeout(dist.get_backend(group))
            found = (c10d.get_timeout(c10d.backend_of(group, d)) for d in ("cuda", "cpu"))
            # A split group inherits its parent's limit, which may be the backstop.
            trace.torch_timeout = next((t for t in found if t and t != BACKSTOP), usual)
            trace.own_timeout = trace.torch_timeout != usual and trace.label != "default"
            self.default = trace if trace.label == "default" else self.default
            self.bind(trace, group, dist.get_backend(group))
        return self.by_group.get(id(group))

    def adopt_all(self) -> None:
        for group in c10d.all_groups():
            self.adopt(group)

    def close(self, group: Any, site: Site) -> None:
        self.by_group.pop(id(group), None)
        for trace in self.all:
            if trace.group is group:
                trace.destroyed, trace.group, trace.backend = site, None, None
        forgotten = [trace for trace in self.all if trace.destroyed is not None][:-_DESTROYED_KEPT]
        self.all = tuple(trace for trace in self.all if trace not in forgotten)

    def release(self) -> None:
        """torch closes a group's connections only when nothing refers to it."""
        self.by_group.clear()
        for trace in self.all:
            trace.group = trace.backend = None

    def timeout(self, trace: GroupTrace) -> float:
        limit = trace.torch_timeout
        if not trace.own_timeout:
            limit = self._settings().timeout or max(limit, (self.default or trace).torch_timeout)
        usual = limit.total_seconds()
        return usual + self._extra * (time.monotonic() < self._extra_until + usual)

    def lengthen(self, seconds: float) -> None:
        now = time.monotonic()
        self._extra = max(self._extra_until - now, 0) + seconds
        self._extra_until = now + self._extra

    def apply_timeouts(self) -> None:
        for trace in self.all:
            wanted = self.extend and trace.completion_known
            if trace.backend is not None and wanted != trace.extended:
                limit = max(BACKSTOP, trace.torch_timeout) if wanted else trace.torch_timeout
                trace.extended = c10d.set_timeout(trace.backend, limit) and wanted

    def notice_new_timeout(self, trace: GroupTrace) -> None:
        """A script can set a group's timeout later, and `dist.breakpoint()` does."""
        current = c10d.get_timeout(trace.backend) if trace.extended else None
        if current is not None and current != max(BACKSTOP, trace.torch_timeout):
            trace.torch_timeout, trace.own_timeout, trace.extended = current, True, False
            self.apply_timeouts()
