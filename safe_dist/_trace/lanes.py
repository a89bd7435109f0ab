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


class Lane:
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


class Lanes:
    def __init__(self, rank: int, settings: Callable[[], Settings]) -> None:
        self.rank, self._settings = rank, settings
        self.all: tuple[Lane, ...] = ()
        self.by_group: dict[int, Lane | dict[str, Lane]] = {}
        """By the group's id; a group with several backends has a lane for each type of device."""
        self.made = 0
        self.extend = False
        """Whether the backends' timeouts give way to the watchdog's."""
        self.default: Lane | None = None
        self._count = 0
        self._extra = self._extra_until = 0.0
        self._reused: Counter[str] = Counter()

    def open(self, name: str, members: tuple[int, ...]) -> Lane:
        if not name.isdecimal():
            # torch gives a name made from a group's ranks out again once that group is destroyed.
            self._reused[name] += 1
            name = f"{name}~{self._reused[name]}" if self._reused[name] > 1 else name
        self._count += 1
        lane = Lane(self._count, name, members, self.rank)
        self.all += (lane,)
        return lane

    def bind(self, lane: Lane, group: Any, backend: object) -> None:
        devices = c10d.device_backends(backend)
        by_backend: dict[str, Lane] = {}
        # The accelerator's backend carries the training, so it gets the group's plain name.
        for device, name in sorted(devices.items(), key=lambda item: item[0] == "cpu"):
            if name in by_backend:
                continue
            own = self.open(f"{lane.name}:{name}", lane.members) if by_backend else lane
            by_backend[name] = own
            own.label, own.torch_timeout = lane.label, lane.torch_timeout
            own.own_timeout = lane.own_timeout
            own.group, own.backend_name = group, name
            own.backend = c10d.backend_of(group, device)
            own.on_device = name != "gloo" and "cpu" not in (
                d for d, backend in devices.items() if backend == name
            )
            own.recorder_id = nccl.recorder_id(own.backend) if own.on_device else None
            own.completion_known = not own.on_device
        by_device = {device: by_backend[name] for device, name in devices.items()}
        self.by_group[id(group)] = by_device if len(by_backend) > 1 else lane
        self.apply_timeouts()

    def adopt(self, group: Any) -> Lane | dict[str, Lane] | None:
        """For a group made before safe_dist attached, or by a route that it does not patch."""
        if id(group) not in self.by_group and c10d.is_registered(group):
            lane = self.open(c10d.group_name(group), c10d.members(group))
            lane.label = "default" if group is dist.group.WORLD else c10d.group_label(group)
            usual = c10d.default_timeout(dist.get_backend(group))
            found = (c10d.get_timeout(c10d.backend_of(group, d)) for d in ("cuda", "cpu"))
            # A split group inherits its parent's limit, which may be the backstop.
            lane.torch_timeout = next((t for t in found if t and t != BACKSTOP), usual)
            lane.own_timeout = lane.torch_timeout != usual and lane.label != "default"
            self.default = lane if lane.label == "default" else self.default
            self.bind(lane, group, dist.get_backend(group))
        return self.by_group.get(id(group))

    def adopt_all(self) -> None:
        for group in c10d.all_groups():
            self.adopt(group)

    def close(self, group: Any, site: Site) -> None:
        self.by_group.pop(id(group), None)
        for lane in self.all:
            if lane.group is group:
                lane.destroyed, lane.group, lane.backend = site, None, None
        forgotten = [lane for lane in self.all if lane.destroyed is not None][:-_DESTROYED_KEPT]
        self.all = tuple(lane for lane in self.all if lane not in forgotten)

    def release(self) -> None:
        """torch closes a group's connections only when nothing refers to it."""
        self.by_group.clear()
        for lane in self.all:
            lane.group = lane.backend = None

    def timeout(self, lane: Lane) -> float:
        limit = lane.torch_timeout
        if not lane.own_timeout:
            limit = self._settings().timeout or max(limit, (self.default or lane).torch_timeout)
        usual = limit.total_seconds()
        return usual + self._extra * (time.monotonic() < self._extra_until + usual)

    def lengthen(self, seconds: float) -> None:
        now = time.monotonic()
        self._extra = max(self._extra_until - now, 0) + seconds
        self._extra_until = now + self._extra

    def apply_timeouts(self) -> None:
        for lane in self.all:
            wanted = self.extend and lane.completion_known
            if lane.backend is not None and wanted != lane.extended:
                limit = max(BACKSTOP, lane.torch_timeout) if wanted else lane.torch_timeout
                lane.extended = c10d.set_timeout(lane.backend, limit) and wanted

    def notice_new_timeout(self, lane: Lane) -> None:
        """A script can set a group's timeout later, and `dist.breakpoint()` does."""
        current = c10d.get_timeout(lane.backend) if lane.extended else None
        if current is not None and current != max(BACKSTOP, lane.torch_timeout):
            lane.torch_timeout, lane.own_timeout, lane.extended = current, True, False
            self.apply_timeouts()
