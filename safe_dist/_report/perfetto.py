"""This module writes a timeline in Chrome's Trace Event format, which Perfetto opens."""

from collections.abc import Iterator
from typing import Any

from safe_dist._report.timeline import MARKED, UNFINISHED, Kind, Lane, Timeline

_Event = dict[str, Any]


def _lane_events(lane: Lane, kinds: list[Kind]) -> Iterator[_Event]:
    process = lane.rank + 1  # Process 0 is the kernel's idle task to Perfetto.
    name = f"rank {lane.rank} ({lane.about})"
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": name}}
    # Slices of one track must nest, and asynchronous calls overlap.
    busy_until: list[int] = []
    for bar in lane.bars:
        track = next((i for i, end in enumerate(busy_until) if end <= bar.start), len(busy_until))
        busy_until[track : track + 1] = [bar.start + bar.length]
        kind = kinds[bar.kind]
        place = {"pid": process, "tid": track + 1, "ts": bar.start}
        details = {
            "call": kind.description,
            "group": kind.group,
            "position": bar.position,
            "site": kind.site,
            "finished": not bar.flags & UNFINISHED,
        }
        yield {"ph": "X", "name": kind.name, **place, "dur": bar.length, "args": details}
        if bar.waiting:
            yield {"ph": "X", "name": "waiting", **place, "dur": bar.waiting}
        if bar.flags & MARKED:
            yield {"ph": "i", "name": "first difference", **place, "s": "p"}


def trace_events(timeline: Timeline) -> dict[str, Any]:
    events = [event for lane in timeline.lanes for event in _lane_events(lane, timeline.kinds)]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
