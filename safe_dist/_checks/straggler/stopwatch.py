"""The stopwatch times a random sample of the script's steps, and tells their work from their waits.

A timed step is a lap: it runs from a step's first call to the next step's. Between laps the tap
pays one comparison. A GPU is timed by events on its stream, since its CPU runs ahead.
"""

import itertools
import math
import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from safe_dist._faults import swallow
from safe_dist._model.calls import Record
from safe_dist._model.pace import BY_BACKWARD, BY_LOOP, BY_OPTIMIZER, FORWARD, REST
from safe_dist._rank.evidence.training import TrainingLog
from safe_dist._rank.torch_api.dispatcher import in_backward
from safe_dist._rank.torch_api.dynamo import uncompiled
from safe_dist._rank.torch_api.events import DeviceClock
from safe_dist._rank.trace.activity import activity
from safe_dist._rank.trace.pending import Call, Description
from safe_dist._rank.trace.step_timer import StepTimer

LAPS_KEPT = 256
_MOST_MARKS = 1 << 14
_PAUSE_FOR_A_MARK = 0.01
_PAUSE_FOR_AN_EVENT = 0.025
"""Each mark of a lap puts the next one off by so long, which bounds the cost of a busy step."""
_UNREAD_KEPT = 4
_DESTROYED_GROUPS_IN_A_LAP = 16
_CALLS_IN_VAIN = 2048
"""After so many calls that belong to no lap, as in an evaluation, the stopwatch takes a rest."""
_WAITED_FOR_IN_CPP = ("ddp-backward", "ddp-buffers", "ddp-forward")


class Kind(NamedTuple):
    """Only laps of one kind can be compared."""

    marked_by: str
    on_device: bool


class Lap(NamedTuple):
    kind: Kind
    began: float
    serial: int
    calls: int
    work: dict[str, float]
    """The keys are phases."""
    wait: float
    waited_in: Record | None
    groups: tuple[str, ...]
    peers: tuple[int, ...]
    on_cpu: float
    backlog: float


class _OpenLap:
    """Each mark holds a moment and what begins there: a phase, or the wait for a kind of call."""

    def __init__(self, first: Call, kind: Kind, began: float, clock: Callable[[], Any]) -> None:
        self.first = first.description
        self.serial = first.serial
        self.kind = kind
        self.began = began
        self.clock = clock
        self.sections = activity.sections_opened
        self.marks: list[tuple[Any, str | Description]] = []
        self.descriptions: set[Description] = set()
        self.latest = first.description
        self.ddp_may_wait = False
        self.calls = 0
        self.on_cpu = 0.0
        self._origin = clock.at_once() if isinstance(clock, DeviceClock) else None

    def read(self) -> Lap | None:
        """The answer is None while the GPU is still in this lap."""
        times = [moment for moment, _ in self.marks]
        backlog = 0.0
        if self._origin and isinstance(self.clock, DeviceClock):
            if (reading := self.clock.read(self._origin, times)) is None:
                return None
            times, backlog = reading
        spent: dict[str | Description, float] = defaultdict(float)
        for (_, what), (start, end) in zip(self.marks, itertools.pairwise(times), strict=False):
            spent[what] += end - start
        waits = {what: seconds for what, seconds in spent.items() if not isinstance(what, str)}
        most = max(waits, key=waits.__getitem__, default=None)
        return Lap(
            self.kind,
            self.began,
            self.serial,
            self.calls,
            work={what: seconds for what, seconds in spent.items() if isinstance(what, str)},
            wait=sum(waits.values()),
            waited_in=Record(most.trace.name, 0, most.operation, most.site) if most else None,
            groups=tuple({d.trace.name for d in self.descriptions if not d.is_message}),
            peers=tuple({d.operation.peer for d in self.descriptions if d.is_message}),
            on_cpu=self.on_cpu,
            backlog=backlog,
        )


class Stopwatch(StepTimer):
    """The main thread, and autograd's while it waits for them, time the laps.

    The watchdog calls `keep_going`, which only assigns, and reads copies of `laps`.
    """

    lap: _OpenLap | None

    def __init__(
        self,
        training: TrainingLog,
        clock: Callable[[], float] = time.perf_counter,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.laps: deque[Lap] = deque(maxlen=LAPS_KEPT)
        self._training = training
        self._clock = clock
        self._device_clock: DeviceClock | None = None
        self._random = random.Random(seed)
        self._main = threading.main_thread().ident
        self._spacing = 0.0
        self._overdue_at = -math.inf
        self._seen = 0
        """This counts the calls that it has seen since it finished a lap or took a rest."""
        self._phase = REST
        self._count: tuple[str, int] | None = None
        self._unread: deque[_OpenLap] = deque(maxlen=_UNREAD_KEPT)

    def keep_going(self, spacing: float) -> None:
        """Laps are to be this many seconds apart. With zero, the next call ends all timing."""
        self._spacing = spacing
        # Calls are skipped by count, which would take very long once the job makes fewer.
        if spacing and self._clock() > self._overdue_at:
            self.due = 0

    def close(self) -> None:
        """This frees the GPU's events now, which a collection in a forked child could not."""
        self.due = math.inf
        self.lap = self._count = None
        self._unread.clear()

    def drop_destroyed(self) -> None:
        """Give up a lap that would keep the traces of many destroyed groups."""
        traces = {what.trace for what in lap.descriptions.copy()} if (lap := self.lap) else set()
        if sum(trace.destroyed is not None for trace in traces) > _DESTROYED_GROUPS_IN_A_LAP:
            self.lap = None

    def _is_training(self) -> bool:
        return threading.get_ident() == self._main or in_backward()

    def _mark(self, lap: _OpenLap, what: str | Description) -> None:
        try:
            moment = lap.clock()
        except RuntimeError as error:
            swallow("marking a moment on the GPU", error)
            moment = None
        lap.ddp_may_wait = False
        lap.marks.append((moment, what))
        if moment is None or len(lap.marks) > _MOST_MARKS:
            self._pause(self._gap_after(lap), lap.serial + _MOST_MARKS)

    @uncompiled
    def call_begins(self, call: Call) -> None:
        if not self._is_training():
            return
        what = call.description
        if not self._spacing:
            self.close()
            return
        if what.site.via == "fsdp" and self._phase == REST:
            self._phase = FORWARD
        self._seen += 1
        if self._seen > _CALLS_IN_VAIN + (call.serial - self.lap.serial if self.lap else 0):
            self._pause(_PAUSE_FOR_A_MARK * _CALLS_IN_VAIN / 4, call.serial + 16 * _CALLS_IN_VAIN)
            return
        try:
            self._follow_steps(call)
        except RuntimeError as error:
            swallow("reading the GPU's times", error)
            self.close()
        if lap := self.lap:
            lap.descriptions.add(what)
            lap.latest = what
            self._mark(lap, what)

    def _follow_steps(self, call: Call) -> None:
        training = self._training
        before = self._count
        count = self._count = (
            (BY_OPTIMIZER, training.rounds)
            if training.rounds
            else (BY_BACKWARD if training.backwards else BY_LOOP, training.backwards)
        )
        what = call.description
        unknown = self._device_clock is None and what.trace.on_device
        if unknown and (gpu := what.trace.backend.gpu_index()) is not None:
            self._device_clock = DeviceClock(gpu)
        lap = self.lap
        if count[0] == BY_LOOP:
            # With no sign of training, a step is over when a call comes round again.
            new_step = lap is None or what in lap.descriptions
        else:
            new_step = before is not None and count != before
        if not new_step:
            return
        kind = Kind(count[0], self._device_clock is not None)
        if lap and lap.kind == kind and (count[0] != BY_LOOP or what is lap.first):
            self._finish(lap, call.serial)
        self.lap = None
        if self.due <= call.serial and not activity.sections:
            self.lap = _OpenLap(call, kind, self._clock(), self._device_clock or self._clock)

    def _finish(self, lap: _OpenLap, serial: int) -> None:
        self._mark(lap, REST)
        lap.calls = serial - lap.serial
        lap.on_cpu = max(self._clock() - lap.began, 1e-6)
        # The script has declared work in a section to be slow.
        if self.lap is lap and lap.sections == activity.sections_opened:
            self._unread.append(lap)
        # Skipping by count gives a long step no more chance of being timed than a short one.
        if skipped := int(2 * self._random.random() * self._gap_after(lap) / lap.on_cpu):
            self._pause(self._gap_after(lap), serial + (skipped - 1) * lap.calls + 1)
        self._seen = -lap.calls  # A whole step may pass before the next lap begins.
        while self._unread and (done := self._unread[0].read()):
            self._unread.popleft()
            self.laps.append(done)

    def _gap_after(self, lap: _OpenLap) -> float:
        each = _PAUSE_FOR_AN_EVENT if lap.kind.on_device else _PAUSE_FOR_A_MARK
        return max(self._spacing, each * len(lap.marks))

    def _pause(self, gap: float, until: int) -> None:
        self.lap = self._count = None
        self._seen = 0
        self._overdue_at = self._clock() + 4 * gap
        self.due = until

    @uncompiled
    def call_returned(self) -> None:
        if (lap := self.lap) and self._is_training():
            self._mark(lap, self._phase)
            lap.ddp_may_wait = lap.latest.site.via in _WAITED_FOR_IN_CPP

    @uncompiled
    def wait_begins(self, call: Call | None = None) -> None:
        """A wait for an unknown call is put down to the latest."""
        if (lap := self.lap) and self._is_training():
            self._mark(lap, call.description if call else lap.latest)

    @uncompiled
    def wait_ends(self) -> None:
        if (lap := self.lap) and self._is_training():
            self._mark(lap, self._phase)

    def times(self, stream: object) -> bool:
        """This tells whether a lap is being timed on the stream."""
        clock = self.lap and self.lap.clock
        return isinstance(clock, DeviceClock) and clock.stream == stream

    @uncompiled
    def enter(self, phase: str) -> None:
        if threading.get_ident() != self._main:
            return
        self._phase = phase
        if lap := self.lap:
            # DDP waits in C++, from its last call until the pass returns.
            if lap.ddp_may_wait:
                lap.marks[-1] = lap.marks[-1][0], lap.latest
            self._mark(lap, phase)
