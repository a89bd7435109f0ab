"""Write a timeline in Chrome's Trace Event format, which Perfetto opens."""

from collections.abc import Iterator
from typing import Any

from safe_dist._explain.runs.timeline import MARKED, UNFINISHED, Kind, Lane, Timeline

_Event = dict[str, Any]


def _bar_positions(lane: Lane) -> Iterator[_Event]:
    """Yield each bar's process, track and start time.

    Overlapping bars get separate tracks, since the slices of one track must nest.
    """
    busy_until: list[int] = []
    for bar in lane.bars:
        track = next((i for i, end in enumerate(busy_until) if end <= bar.start), len(busy_until))
        busy_until[track : track + 1] = [bar.start + bar.length]
        yield {"pid": _process_id(lane), "tid": track + 1, "ts": bar.start}


def _process_id(lane: Lane) -> int:
    """Return the process id under which Perfetto shows a lane."""
    return lane.rank + 1  # Process 0 is the kernel's idle task to Perfetto.


def _lane_events(lane: Lane, places: list[_Event], kinds: list[Kind]) -> Iterator[_Event]:
    """Yield the events for one rank's name, optimizer steps and calls."""
    name = f"rank {lane.rank}{lane.stages and ', '}{lane.stages} ({lane.about})"
    yield {"ph": "M", "pid": _process_id(lane), "name": "process_name", "args": {"name": name}}
    for time, count in lane.steps:
        place = {"pid": _process_id(lane), "tid": 1, "ts": time}
        yield {"ph": "i", "name": f"optimizer step {count}", **place, "s": "p"}
    for bar, place in zip(lane.bars, places, strict=True):
        kind = kinds[bar.kind]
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
    """Return the timeline as a Trace Event document, with a flow for each message."""
    lanes = {lane.rank: lane for lane in timeline.lanes}
    places = {rank: list(_bar_positions(lane)) for rank, lane in lanes.items()}
    events = [e for r, lane in lanes.items() for e in _lane_events(lane, places[r], timeline.kinds)]
    for number, link in enumerate(timeline.links):
        flow = {"name": "message", "cat": "message", "id": number}
        receive = lanes[link.target].bars[link.receive]
        # A flow ends within its slice, and not before it began.
        arrival = {**places[link.target][link.receive], "ts": receive.start + receive.waiting}
        events.append({"ph": "s", **flow, **places[link.source][link.send]})
        events.append({"ph": "f", "bp": "e", **flow, **arrival})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
