"""A census tells the leader which ranks agree, at a few numbers for each.

Each speaker reports a row for each rank of its machine, and merges the ranks that agree on a
facet: a large group, a model, their samples or their pace. The heartbeats follow, compressed, and
the leader opens only those that it comes to need.
"""

import math
import struct
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from safe_dist._diagnose.wording.phrases import lines_of
from safe_dist._model import codec
from safe_dist._model.digest import fingerprint
from safe_dist._model.pace import stage_of
from safe_dist._model.ranks import size
from safe_dist._model.snapshot import CRASHED, TERMINATED, GroupState, Snapshot, Wait

FEW = 16
"""The members of a group of up to this size are not merged where that group is shown."""
PACE = 1
"""This is the facet of the ranks' paces."""
_SAME_PACE = 1.03
_HEAD = struct.Struct("=QIIIII")
"""It holds a mark of the census, the speaker, the sizes of the three parts, and their checksum."""
_BETWEEN = b"\n\n"


class Row(NamedTuple):
    rank: float
    kind: float
    """Ranks of one kind differ only in their clocks, their facets and their small groups."""
    waits: float
    """Ranks with the same number are in the very same calls."""
    silent: float
    idle: float
    waited: float
    """This is the age of its oldest wait, or -1."""
    due: float
    """No wait of this rank can reach its limit in fewer seconds."""
    at_rest: float
    work: float
    flagged: float
    """It has seen something wrong, other than a wait."""
    slow: float
    """It lags a ring peer."""
    stricken: float
    """It got SIGTERM, or met a NaN, at this time."""


_WIDTH = len(Row._fields)


def _number(value: object) -> int:
    """A float holds it exactly."""
    return fingerprint(value) >> 4


def is_large(state: GroupState) -> bool:
    return size(state.members) > FEW


def group_facet(name: str, members: str) -> int:
    return _number((name, members))


def training_facets(snapshot: Snapshot) -> dict[int, Hashable]:
    facets: dict[int, Hashable] = {_number(one.model): one.checks[-1:] for one in snapshot.replicas}
    if snapshot.samples:
        facets[_number(snapshot.samples[:2])] = ()
    return facets


def wait_key(snapshot: Snapshot, wait: Wait) -> Hashable:
    """The waits for one collective share a key."""
    record = wait.record
    members = next((state.members for state in snapshot.groups if state.name == record.group), "")
    link = record.operation.is_message and (int(snapshot.rank), record.operation.peer)
    return record.group, members, link or record.position


def _manner(wait: Wait) -> Hashable:
    record = wait.record
    flags = wait._replace(age=0, serial=0, behind=())[1:]
    return record.operation.name, record.operation.numel, lines_of(record.site), flags


def _kind(snapshot: Snapshot) -> int:
    """With the facets, this covers what a rule could tell two ranks apart by."""
    training = snapshot.training
    return _number(
        (
            (bool(snapshot.silent), snapshot.process, snapshot.paused, bool(snapshot.threads)),
            (snapshot.state, snapshot.left_at and lines_of(snapshot.left_at)),
            "".join(char for char in snapshot.error[:200] if not char.isdigit()),
            (snapshot.groups_made, snapshot.allowance, snapshot.at_rest <= snapshot.allowance),
            [_manner(wait) for wait in snapshot.waits],
            [[frame[1:3] for frame in stack.frames] for stack in snapshot.stacks[:1]],
            (training[:5], training.without_gradient, training.arguments, training.buffers),
            ([forward.number for forward in training.unanswered], training.synced),
            [(one.number, one.length, one.given, one.ended, one.unused) for one in training.passes],
            [(lines_of(caught.error.site), caught.times) for caught in training.caught],
            snapshot.handling and lines_of(snapshot.handling.site),
        )
    )


def _in_group(snapshot: Snapshot, state: GroupState) -> Hashable:
    waits = (wait for wait in snapshot.waits if wait.record.group == state.name)
    nan = snapshot.non_finite
    return (
        (*state[2:8], state.connected, state.broken, state.destroyed is None),
        nan.position if nan and nan.group == state.name else None,
        tuple(
            (
                (wait.record.position, wait.record.operation, wait.record.serves, _manner(wait)),
                tuple(one.record.group for one in snapshot.waits if one.serial in wait.behind),
                wait.record.operation.root == snapshot.rank,
            )
            for wait in waits
            if not wait.record.operation.is_message
        ),
    )


def _facets(snapshot: Snapshot) -> dict[int, Hashable]:
    facets = training_facets(snapshot)
    for state in filter(is_large, snapshot.groups):
        facets[group_facet(state.name, state.members)] = _in_group(snapshot, state)
    if (pace := snapshot.pace) and pace.work.median > 0:
        level = int(math.log(pace.work.median, _SAME_PACE))
        facets[PACE] = level, pace.marked_by, stage_of(snapshot.rank, pace)
    return facets


def _gpus(snapshot: Snapshot) -> set[tuple[str, str, str]]:
    return {(state.name, state.gpu_host, state.gpu) for state in snapshot.groups if state.gpu}


def _row(snapshot: Snapshot, *, slow: bool, shares_a_gpu: bool) -> Row:
    timeouts = {state.name: state.timeout for state in snapshot.groups}
    waits = [wait for wait in snapshot.waits if not wait.excused]
    timed = [] if snapshot.silent else waits
    left = ((w.limit or timeouts.get(w.record.group, math.inf)) - w.age for w in timed)
    failed = snapshot.state == CRASHED or any(wait.failed for wait in snapshot.waits)
    doubts = snapshot.disagrees and not snapshot.silent
    nan = snapshot.non_finite
    met_a_nan = nan.started if nan else math.inf
    return Row(
        rank=snapshot.rank,
        kind=_kind(snapshot),
        waits=_number([wait_key(snapshot, wait) for wait in waits]),
        silent=snapshot.silent,
        idle=snapshot.idle + snapshot.silent,
        waited=max((wait.age for wait in timed), default=-1),
        due=min(left, default=math.inf),
        at_rest=math.inf if snapshot.gone else snapshot.at_rest,
        work=snapshot.pace.work.median if snapshot.pace else 0,
        flagged=failed or doubts or shares_a_gpu or bool(nan),
        slow=slow,
        stricken=snapshot.taken if snapshot.state == TERMINATED else met_a_nan,
    )


def report(name: str, heartbeats: Sequence[Snapshot], slow: Iterable[int] = ()) -> bytes:
    """The first heartbeat is the speaker's."""
    gpus = Counter(gpu for one in heartbeats for gpu in _gpus(one))
    lagging = set(slow)
    rows = array("d")
    agreeing: dict[tuple[int, int], list[int]] = defaultdict(list)
    for one in heartbeats:
        shares_a_gpu = any(gpus[gpu] > 1 for gpu in _gpus(one))
        rows.extend(_row(one, slow=one.rank in lagging, shares_a_gpu=shares_a_gpu))
        for facet, value in _facets(one).items():
            agreeing[facet, _number(value)].append(one.rank)
    sides = array("q", [n for key, ranks in agreeing.items() for n in (*key, len(ranks), *ranks)])
    texts = [heartbeats[0].host, *map(codec.encode_snapshot, heartbeats)]
    packed = zlib.compress(_BETWEEN.join(text.encode(errors="replace") for text in texts))
    parts = rows.tobytes(), sides.tobytes(), packed
    body = b"".join(parts)
    speaker = heartbeats[0].rank
    return _HEAD.pack(fingerprint(name), speaker, *map(len, parts), zlib.crc32(body)) + body


class _Report(NamedTuple):
    speaker: int
    ranks: list[int]
    sides: bytes
    packed: bytes


class Census:
    """The leader's watchdog gathers the reports here, and asks about them once it has them all."""

    def __init__(self, name: str, world: int) -> None:
        self.name = name
        self.world = world
        self.counted = 0
        self.reports = 0
        """So many came through the store."""
        self._mark = struct.pack("=Q", fingerprint(name))
        self._table = array("d", bytes(8 * _WIDTH * world))
        self._reports: dict[int, _Report] = {}
        self._source: list[_Report | None] = [None] * world
        self._opened: dict[int, list[bytes]] = {}
        self._heartbeats: dict[int, Snapshot] = {}

    def add(self, value: bytes) -> None:
        self.fill_in(value)
        self.reports = len(self._reports)

    def fill_in(self, value: bytes) -> None:
        """Anything in the value but whole reports for this census is passed over."""
        at = value.find(self._mark)
        while 0 <= at <= len(value) - _HEAD.size:
            _, speaker, rows, sides, packed, checksum = _HEAD.unpack_from(value, at)
            at += _HEAD.size
            end = at + rows + sides + packed
            if speaker in self._reports:
                at = end
            elif zlib.crc32(body := value[at:end]) == checksum:
                self._take(
                    speaker, array("d", body[:rows]), body[rows : rows + sides], body[-packed:]
                )
                at = end
            at = value.find(self._mark, at)

    def _take(self, speaker: int, rows: "array[float]", sides: bytes, packed: bytes) -> None:
        ranks = list(map(int, rows[::_WIDTH]))
        report = self._reports[speaker] = _Report(speaker, ranks, sides, packed)
        table = self._table
        source = self._source
        silent = Row._fields.index("silent")
        for rank, start in zip(ranks, range(0, len(rows), _WIDTH), strict=True):
            at = rank * _WIDTH
            # While a speaker is being replaced two can report a rank, and one may not hear it.
            if source[rank] is None or table[at + silent]:
                self.counted += source[rank] is None
                source[rank] = report
                table[at : at + _WIDTH] = rows[start : start + _WIDTH]

    def lacks(self, ranks: range) -> bool:
        return None in self._source[ranks.start : ranks.stop]

    def unreported(self) -> list[int]:
        if self.counted == self.world:
            return []
        return [rank for rank, source in enumerate(self._source) if source is None]

    def column(self, name: str) -> Sequence[float]:
        """The column has that field of `Row` for each rank."""
        return self._table[Row._fields.index(name) :: _WIDTH]

    def _sides(self, report: _Report) -> Iterator[tuple[int, int, list[int]]]:
        numbers = array("q", report.sides).tolist()
        at = 0
        while at < len(numbers):
            end = at + 3 + numbers[at + 2]
            yield numbers[at], numbers[at + 1], numbers[at + 3 : end]
            at = end

    @cached_property
    def _merged(self) -> dict[int, dict[int, list[int]]]:
        merged: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        source = self._source
        overlap = sum(len(report.ranks) for report in self._reports.values()) > self.counted
        for report in self._reports.values():
            for facet, value, ranks in self._sides(report):
                own = [rank for rank in ranks if source[rank] is report] if overlap else ranks
                merged[facet][value] += own
        return merged

    def sides(self, facet: int) -> list[list[int]]:
        """The ranks of each side agree on the facet. Those that lack it are on none."""
        return [ranks for ranks in self._merged.get(facet, {}).values() if ranks]

    def _report_of(self, rank: int) -> _Report:
        report = self._source[rank]
        assert report
        return report

    def speaker(self, rank: int) -> int:
        return self._report_of(rank).speaker

    def machine(self, rank: int) -> list[int]:
        return self._report_of(rank).ranks

    def hosts(self, ranks: Iterable[int]) -> set[str]:
        reports = (self._reports[speaker] for speaker in set(map(self.speaker, ranks)))
        heads = (zlib.decompressobj().decompress(report.packed, 512) for report in reports)
        return {head.partition(_BETWEEN)[0].decode(errors="replace") for head in heads} - {""}

    def heartbeat(self, rank: int) -> Snapshot:
        if rank not in self._heartbeats:
            report = self._report_of(rank)
            if report.speaker not in self._opened:
                self._opened[report.speaker] = zlib.decompress(report.packed).split(_BETWEEN)[1:]
            text = self._opened[report.speaker][report.ranks.index(rank)]
            self._heartbeats[rank] = codec.decode_snapshot(text)
        return self._heartbeats[rank]
