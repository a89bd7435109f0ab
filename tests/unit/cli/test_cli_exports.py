"""The timeline's page, Perfetto's trace and Prometheus's metrics, from made-up runs."""

from pathlib import Path

import pytest
from cli_exports import HOSTILE, exchanging, flows, parsed
from cli_runs import mismatched, rank_of, saved, site, stalled

from safe_dist._diagnose.job import Job as Ranks
from safe_dist._model.calls import NONE, channel
from safe_dist._model.finding import Diagnosis
from safe_dist._report.prometheus import metrics
from safe_dist._report.status import describe_job


def test_the_page_needs_nothing_else(cli):
    answer = cli("timeline", saved(mismatched(3, 1, where=site(7, HOSTILE)), Path("runs")))
    page = Path("safe_dist_timeline.html").read_text()
    assert answer.status == 0 and "wrote safe_dist_timeline.html" in answer.out
    assert "http:" not in page and "https:" not in page and "<img" not in page
    assert page.count("</script>") == 2


def test_a_receive_from_any_rank_is_joined_to_no_send(cli):
    receiver = exchanging(1, "recv", 0)
    group = receiver.groups[0]
    group = group._replace(messages=(*group.messages, (channel("recv", NONE, 0), 1)))
    saved([exchanging(0, "send", 1), receiver._replace(groups=(group,))], Path("runs"))
    assert not flows(cli("timeline", "runs", "--json").json["traceEvents"])


def test_perfetto_slices_nest_on_one_corrected_clock(cli):
    near, far = rank_of(0, 2), rank_of(1, 2, host="far", skew=500)
    overlapping = near.history[0]._replace(ended=near.history[1].started + 0.001)
    saved([near._replace(history=(overlapping, *near.history[1:])), far], Path("runs"))
    events = cli("timeline", "runs", "--json").json["traceEvents"]
    calls = [event for event in events if event["name"] == "all_reduce"]
    assert len(calls) == 40 and max(call["ts"] for call in calls) < 3e6
    ends = {}
    for call in calls:
        assert call["ts"] >= ends.get((call["pid"], call["tid"]), 0)
        ends[call["pid"], call["tid"]] = call["ts"] + call["dur"]


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *((name, name) for name in ('a"} 1\nb{c="', "ends in \\", "\\n", "{é,=} #", "")),
        ("\x1b[31m\r\0", r"\x1b[31m\r\x00"),
        ("\udcff", r"\udcff"),
    ],
)
def test_any_name_stays_a_label(name, label):
    _, run = describe_job(name, Ranks(stalled(2, 1, host=name, note=name)), ())
    text = metrics([run], {name: [Diagnosis(name, (), name)] * 2}).encode().decode()
    found = parsed(text)
    assert found["rank_calls_total"] == {(label, label, "0"): 21, (label, label, "1"): 20}
    assert found["findings"] == {(label, label, "error"): 2}


@pytest.mark.parametrize("flag", ["--json", "--watch"])
def test_metrics_have_one_form(cli, flag):
    answer = cli("status", "--prometheus", flag)
    assert (answer.status, answer.out) == (2, "") and flag in answer.err
