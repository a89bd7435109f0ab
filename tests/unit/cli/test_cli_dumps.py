"""What `explain` concludes from Flight Recorder dumps."""

import random
from pathlib import Path

import pytest
from cli_runs import RUN, mismatched, saved
from made_up_dumps import START, Recorder, absent, trained, written

from safe_dist._explain.dumps import dump_loading

WHOLE_OR_NOT = pytest.mark.parametrize("kept", [{}, {"last": 7}, {"only_active": True}])
STUCK = {"state": "scheduled"}


def verdict(cli, *arguments):
    found = cli("explain", *arguments, "--json").json
    return found["code"], found["culprits"]


@WHOLE_OR_NOT
@pytest.mark.parametrize("protocol", [2, 5, None])
@pytest.mark.parametrize("version", ["2.1", "2.10"])
def test_an_awaited_rank_and_a_mismatch(cli, kept, protocol, version):
    ranks = absent(4, 2, steps=20, version=version)
    answer = cli("explain", written(ranks, protocol=protocol, **kept))
    line = " at train.py:20" if protocol else ""
    assert answer.status == 1
    assert f"ranks 0-1, 3 waited for rank 2, which had not called all_reduce{line}\n" in answer.out
    assert "collective #21 of the default group" in answer.out and "contextlib" not in answer.out
    ranks[2].hang(size=5)
    assert verdict(cli, written(ranks, protocol=protocol, **kept)) == ("collective-mismatch", [2])


def test_the_line_is_that_of_the_first_call_not_made(cli):
    ranks = trained(3)
    for one in ranks[::2]:
        one.call("broadcast", line=15).hang()
    found = cli("explain", written(ranks), "--json").json
    assert found["summary"].endswith("rank 1, which had not called broadcast at train.py:15")
    assert "train.py:20" in found["text"]


def test_a_rank_that_ran_on_after_its_mismatch_is_still_blamed(cli):
    ranks = absent(3, 2)
    ranks[2].call(size=3).call().hang()
    answer = cli("explain", written(ranks), "--calls")
    assert "rank 2 called all_reduce float32[3] where ranks 0-1" in answer.out
    assert "> first difference, at #6" in answer.out and "lacks" not in answer.out


def test_no_rank_is_blamed_for_a_missing_or_older_dump(cli):
    ranks = absent(4, 2)
    answer = cli("explain", written(ranks[:2] + ranks[3:], "a"), "--json")
    assert (answer.status, answer.json["culprits"], answer.json["missing"]) == (3, [], [2])
    assert verdict(cli, written(ranks[1:3], "b")) == ("rank-stalled", [2])
    assert verdict(cli, written([*ranks[:2], *trained(4, steps=3)[2:]], "c")) == ("unknown", [])
    assert verdict(cli, written(trained(4)[:3], "d")) == ("unknown", [])
    assert verdict(cli, written(trained(4), "e")) == ("none", [])
    outvoted = [*absent(5, 2)[:2], trained(5)[2].hang("broadcast")]
    assert verdict(cli, written(outvoted, "f")) == ("collective-mismatch", [])


def test_dumps_left_by_earlier_runs_are_set_aside(cli):
    written(trained(4, start=START - 9000))
    written([Recorder(1, 3, start=START - 900).call(times=5).call("broadcast")])
    found = cli("explain", written(absent(3, 1)[::2]), "--json").json
    assert (found["code"], found["missing"]) == ("unknown", [1])
    assert "the dump of ranks 1, 3, whose calls or clock show" in found["text"]


def test_waits_are_followed_through_subgroups(cli):
    ranks = trained(4, {"1": [0, 1], "2": [1, 3]})
    ranks[0].hang(group="1")
    ranks[1].hang(group="2").hang(group="1")
    ranks[2].hang()
    answer = cli("explain", written(ranks))
    assert "waited for rank 3" in answer.out and "group 2 (ranks 1, 3)" in answer.out


@pytest.mark.parametrize("ran_ahead", [(), (0,), (0, 1)])
def test_groups_used_in_different_orders(cli, ran_ahead):
    ranks = trained(2, {"1": [0, 1], "2": [0, 1]})
    for one, order in zip(ranks, ("12", "21"), strict=True):
        for group in order[: 1 + (one.rank in ran_ahead)]:
            one.hang(group=group)
    assert verdict(cli, written(ranks)) == ("deadlock", [])


def test_a_call_that_everyone_made(cli):
    answer = cli("explain", written([one.hang(times=3) for one in trained(3)]))
    assert "[transport-stalled]" in answer.out and "no root, reduce op or splits" in answer.words
    ranks = [one.hang(state="scheduled" if one.rank == 1 else "started") for one in trained(3)]
    assert "still queued on rank 1" in cli("explain", written(ranks)).words


@WHOLE_OR_NOT
def test_a_pipeline_in_a_subgroup(cli, kept):
    first, _, second, third = ranks = trained(4, {"1": [0, 2, 3]})
    for _ in range(9):
        first.message("send", 2, group="1")
        second.message("recv", 0, group="1").message("send", 3, group="1")
        third.message("recv", 2, group="1")
    second.message("recv", 0, group="1", **STUCK)
    third.message("recv", 2, group="1", **STUCK)
    found = cli("explain", written(ranks, **kept), "--json").json
    which = "which likely" if kept else "which"
    assert found["summary"] == (
        f"ranks 2-3 waited for rank 0, {which} had not made the other side of recv at train.py:30"
    )


def test_messages_of_different_sizes_are_compared_only_as_a_known_pair(cli):
    sender, receiver = ranks = trained(2)
    sender.message("send", 1, times=9).message("send", 1, 4, **STUCK)
    receiver.message("recv", 0, times=9).message("recv", 0, 8, **STUCK)
    assert "sent float32[4] where rank 1 expected float32[8]" in cli("explain", written(ranks)).out
    assert verdict(cli, written(ranks, last=4)) == ("unknown", [])


@pytest.mark.parametrize("last", [None, 9, 10, 11])
def test_a_ring_of_batches(cli, last):
    ranks = trained(3)
    for one in ranks:
        ring = ("send", (one.rank + 1) % 3), ("recv", (one.rank - 1) % 3)
        one.batch(*ring, times=6)
        if one.rank != 1:
            one.now += 10**9
            one.batch(*ring, **STUCK)
    assert verdict(cli, written(ranks, last=last)) == ("rank-stalled", [1])


def test_a_batch_blames_a_peer_only_if_that_one_cannot_have_answered(cli):
    first, middle, last = ranks = trained(3, steps=20)
    for one in (first, last):
        one.now += 10**9
        one.batch(("send", 1), ("recv", 1))
    middle.batch(("recv", 0), ("send", 0), ("recv", 2), ("send", 2), **STUCK)
    assert verdict(cli, written(ranks, last=9)) == ("unknown", [])
    del middle.entries[20:]
    middle.batch(("recv", 2), ("send", 2), **STUCK)
    assert verdict(cli, written(ranks, last=9)) == ("rank-stalled", [2])


def test_torch_2_4_counts_batches_among_the_collectives(cli):
    ranks = trained(3, version="2.1")
    for _ in range(4):
        ranks[0].batch(("send", 1))
        ranks[1].batch(("recv", 0))
        for one in ranks:
            one.call("broadcast").call()
    ranks[1].hang()
    ranks[2].hang()
    assert verdict(cli, written(ranks)) == ("rank-stalled", [0])
    assert verdict(cli, written(ranks, last=9)) == ("unknown", [])


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_job_shows_no_fault_wherever_its_buffers_begin(cli, seed):
    chance = random.Random(seed)
    ranks = trained(4, {"1": [0, 2], "2": [1, 3]}, version=chance.choice(["2.1", "2.10"]))
    for _ in range(40):
        source, target = chance.sample(ranks, 2)
        kind = chance.choice(["0", "1", "2", "message", "batch"])
        name = chance.choice(["all_reduce", "broadcast", "_all_gather_base"])
        size = chance.randrange(1, 9)
        if kind == "message":
            source.message("send", target.rank, size)
            target.message("recv", source.rank, size)
        elif kind == "batch":
            source.batch(("send", target.rank), ("recv", target.rank))
            target.batch(("recv", source.rank), ("send", source.rank))
        for one in ranks:
            if kind in one.groups:
                one.call(name, size, group=kind)
    for one in ranks:
        written([one], last=chance.randrange(1, 60))
    assert verdict(cli, "dumps") == ("none", [])


def test_only_the_latest_finished_calls_of_a_large_job_are_kept(cli, monkeypatch):
    monkeypatch.setattr(dump_loading, "_MAX_TOTAL_CALLS", 1)
    ranks = absent(3, 2, steps=300)
    ranks[2].call(size=3).hang(times=300)
    assert verdict(cli, written(ranks)) == ("collective-mismatch", [2])
    assert cli("timeline", "dumps", "--json").out.count('"finished":true') == 3 * 256


def test_a_second_init_starts_the_numbers_again(cli):
    ranks = absent(2, 1)
    for one in ranks:
        earlier = Recorder(one.rank, 2, start=START - 1).call("broadcast", times=9).entries
        one.entries = [*earlier, *({**entry, "pg_id": 1} for entry in one.entries)]
    assert verdict(cli, written(ranks)) == ("rank-stalled", [1])


@pytest.mark.parametrize(
    "name", ["{}", "trace.{}", "job4711{}", "run-7_rank{:05}.pkl", "é \n{}.json", "v1.2_{}.pickle"]
)
def test_any_prefix(cli, name):
    folder = written(absent(12, 10), name=name)
    assert verdict(cli, *Path(folder).iterdir()) == ("rank-stalled", [10])
    Path(folder, "slurm-4711.out").write_text("a log\n")
    Path(folder, "epoch_3.pkl").write_bytes(b"\x80\x02ctorch\nTensor\n.")
    assert verdict(cli, folder) == ("rank-stalled", [10])


def test_machines_are_joined_and_jobs_are_kept_apart(cli):
    ranks = absent(4, 3)
    written(ranks[:2], "all/one/node0")
    written(ranks[2:], "all/one/node1")
    written(ranks[2:], "all/one/node1", "nccl_trace_rank_{}.json", protocol=None)
    written(trained(4), "all/two")
    assert "train.py:10" in cli("explain", "all/one").out
    assert verdict(cli, "all", "--run", "one") == ("rank-stalled", [3])
    assert verdict(cli, "all", "--run", "two") == ("none", [])
    assert "other runs, for --run: all/" in cli("explain").out


def test_a_watched_run_is_not_hidden_by_the_dumps_that_it_saved(cli):
    saved(mismatched(3, 1), Path("runs"))
    folder = written(absent(3, 2), f"runs/{RUN}/flight_recorder", "rank_{}")
    answer = cli("explain", "runs")
    assert "rank 1 called barrier" in answer.out and "other runs" not in answer.out
    assert verdict(cli, folder) == ("rank-stalled", [2])


def test_a_log_leads_only_where_it_knows_more(cli):
    ranks = absent(3, 1)
    Path("timeout.log").write_text(
        "[rank0]:[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout"
        ": WorkNCCL(SeqNum=6, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for "
        "600010 milliseconds before timing out.\n"
    )
    Path("crash.log").write_text(
        "[rank1]: Traceback (most recent call last):\n"
        '[rank1]:   File "train.py", line 12, in <module>\n'
        "[rank1]: KeyError: 'label'\n" + Path("timeout.log").read_text()
    )
    assert verdict(cli, "timeout.log", written(ranks), "--calls") == ("rank-stalled", [1])
    assert cli("explain", "dumps", "timeout.log").out.startswith("safe-dist: error[rank-stalled]")
    assert verdict(cli, "dumps", "crash.log") == ("rank-crashed", [1])
    assert "waited for rank 1" in cli("explain", "dumps", "crash.log").out
    assert verdict(cli, written(ranks[::2], "some"), "timeout.log")[0] == "timeout"


def test_the_timeline_of_dumps(cli):
    events = cli("timeline", written(absent(3, 1)), "--json").json["traceEvents"]
    calls = [event for event in events if event["name"] == "all_reduce"]
    unfinished = [(call["pid"], call["dur"]) for call in calls if not call["args"]["finished"]]
    assert len(calls) == 17 and unfinished == [(1, 600e6), (3, 600e6)]
    assert "train.py:20" in calls[-1]["args"]["site"]
