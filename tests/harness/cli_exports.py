"""Inputs and parsers for the tests of the timeline and of the Prometheus metrics."""

import pytest
from cli_runs import rank_of, site

from safe_dist._model.calls import Operation, channel

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\"><!--{{script}}"


def flows(events):
    """Each flow's two slices, as their ranks and descriptions."""
    ends = {}
    for flow in (event for event in events if event["ph"] in "sf"):
        *_, call = (
            event
            for event in events
            if "call" in event.get("args", ())
            and (event["pid"], event["tid"]) == (flow["pid"], flow["tid"])
            if event["ts"] <= flow["ts"] <= event["ts"] + event["dur"]
        )
        ends.setdefault(flow["id"], []).append((flow["pid"] - 1, call["args"]["call"]))
    return sorted(ends.values())


def exchanging(rank, name, peer, serves=""):
    snapshot = rank_of(rank, 2, steps=3, where=site(10))
    message = Operation(name, peer=peer)
    history = (call._replace(operation=message, serves=serves) for call in snapshot.history)
    group = snapshot.groups[0]._replace(calls=0, digest=0, messages=((channel(name, peer, 0), 3),))
    return snapshot._replace(history=tuple(history), groups=(group,))


def parsed(text):
    """Each metric's values by their labels, none of which may come twice."""
    parser = pytest.importorskip("prometheus_client.parser")
    found = {}
    for family in parser.text_string_to_metric_families(text):
        assert family.type in ("counter", "gauge") and family.documentation
        for sample in family.samples:
            values = found.setdefault(sample.name.removeprefix("safe_dist_"), {})
            assert tuple(sample.labels.values()) not in values
            values[tuple(sample.labels.values())] = sample.value
    return found
