"""The exchange, with a store in memory and a clock that only the test moves."""

import random

import pytest
from mesh_jobs import CODES, MeshJob
from played_jobs import PlayedJob
from programs import Program, Step
from simulation import Simulation

from safe_dist._model import codec
from safe_dist._model.calls import Operation
from safe_dist._model.finding import Diagnosis
from safe_dist._model.verdict import Verdict
from safe_dist._rank.watch.lease import Lease

SUM = Operation("all_reduce", 1, "float32", (1,), reduce="sum")


def played(*steps, age=1.0, **options):
    """The ranks stay where these steps leave them, as `described` has them, and their waits age."""
    simulation = Simulation(Program([tuple(range(len(steps)))], list(steps)), 0)
    while simulation.step():
        pass
    described = simulation.snapshots(age)

    def describe(rank, now, history=0):
        details = described[rank]
        return details._replace(
            run="run",
            taken=now,
            idle=details.idle + now,
            waits=tuple(wait._replace(age=wait.age + now) for wait in details.waits),
            history=details.history if history else (),
        )

    job = PlayedJob(describe, len(steps), **options)
    job.described = described
    return job


def call(operation=SUM):
    return [Step("call", 1, 0, operation)]


STALL = [Step("stall", 1)]
ODD = call(SUM._replace(dtype="int32"))
EACH_RECEIVES = [call(Operation("recv", 1, "float32", peer=1 - rank)) for rank in range(2)]


def waiting_for_rank_3(**options):
    return played(call(), call(), call(), STALL, **options)


def test_a_healthy_job_has_no_leader():
    job = played(*[call() + STALL] * 4)
    job.run(5, until=job.leaders)
    assert (job.leaders(), job.verdicts(), job.store["run/lead"]) == ([], {()}, b"")


def test_a_healthy_job_costs_the_store_by_its_machines_and_every_rank_sees_its_peers():
    talks = []
    for per_machine in (2, 8):
        job = played(*[call() + STALL] * 4 * per_machine, per_machine=per_machine)
        job.run(2)
        before = job.talks
        job.run(10)
        talks.append(job.talks - before)
        assert job.speakers() == list(range(0, 4 * per_machine, per_machine))
        last_of_a_machine = job.ranks[per_machine - 1].exchange
        assert last_of_a_machine.peers()[per_machine].taken > job.now - 1.5
    assert talks[1] <= 1.1 * talks[0] <= 100


@pytest.mark.parametrize("seed", range(24))
def test_one_leader_gives_one_verdict_to_all(seed):
    culprit = random.Random(seed).randrange(6)
    steps = [ODD if rank == culprit else call() for rank in range(6)]
    job = played(*steps, per_machine=(1, 2, 6)[seed % 3], seed=seed)
    job.has_an_alarm = seed < 12
    job.run(1 if job.has_an_alarm else 2)
    assert job.verdicts() == {(("collective-mismatch", (culprit,)),)}


def test_of_ranks_that_claim_at_once_one_leads():
    leases = [Lease(rank, 1) for rank in range(4)]
    key = b""
    for _ in range(6):
        # Every rank reads before any has written.
        writers = [lease for lease in leases if lease.claimed or lease.held]
        for lease in leases:
            lease.follow(key, wanted=True, now=0)
        key = writers[-1].renewal().encode() if writers else key
        assert sum(lease.held for lease in leases) <= 1
    assert sum(lease.held for lease in leases) == 1


def test_of_two_leaders_the_higher_gives_way():
    job = waiting_for_rank_3()
    job.run(1)
    for rank in job.ranks.values():
        rank.exchange.resign()
        rank.exchange.speaker.lease.held = rank.rank in (1, 2)
    job.store["run/lead"] = b"1:0"
    for rank in job.ranks.values():
        rank.exchange.outbox.flush()
    job.run(2)
    assert job.leaders() == [1]


def test_another_rank_takes_over_from_a_leader_that_dies():
    job = waiting_for_rank_3(age=55)
    job.run(1)
    job.dead.update(job.leaders())
    job.run(0.4)
    assert job.dead and job.leaders() == []
    job.run(6)
    assert job.verdicts() == {(("rank-stalled", (3,)),)}


@pytest.mark.parametrize(("fate", "code"), [("dead", "rank-lost"), ("frozen", "rank-stalled")])
def test_the_next_rank_speaks_for_a_machine_whose_speaker_stops(fate, code):
    job = played(call(), call(), STALL, call(), age=56, per_machine=2)
    job.run(1)
    getattr(job, fate).add(2)
    job.run(4)
    assert job.speakers() == [0, 3]
    assert job.verdicts() == {((code, (2,)),)}


def test_a_speaker_that_thaws_speaks_again():
    job = played(*[call() + STALL] * 3, per_machine=3)
    job.run(1)
    job.frozen.add(0)
    job.run(2)
    assert job.speakers() == [1]
    job.frozen.clear()
    job.ranks[0].beat_by(job.now)
    job.run(1)
    assert (job.speakers(), job.verdicts()) == ([0], {()})


def test_a_machine_that_falls_silent_is_lost_only_when_the_time_is_up():
    job = played(call(), call(), STALL, STALL, age=50, per_machine=2)
    job.run(1)
    job.frozen.update((2, 3))
    job.run(8)
    assert job.verdicts() == {()}
    job.run(3)
    assert job.verdicts() == {(("rank-lost", (2, 3)),)}


def test_a_leader_resigns_when_nothing_is_left_to_watch():
    job = waiting_for_rank_3()
    job.run(1)
    assert job.leaders()
    job.described[:] = [details._replace(waits=()) for details in job.described]
    job.run(2)
    assert (job.leaders(), job.store["run/lead"]) == ([], b"")


def test_a_deadlock_is_not_declared_until_every_rank_in_it_has_answered():
    job = played(*EACH_RECEIVES)
    job.ranks[1].answers_from = 5
    job.run(5)
    assert job.verdicts() == {()}
    job.run(3)
    assert job.verdicts() == {(("deadlock", ()),)}


def test_an_answer_to_an_earlier_request_does_not_count():
    job = played(*EACH_RECEIVES)
    job.ranks[1].answers_from = float("inf")
    stale = job.describe(1, 0, history=1)._replace(answered="0.0")
    job.store.put({"run/detail/1": codec.encode_snapshot(stale)})
    job.run(5)
    assert job.verdicts() == {()}


def test_new_leaders_do_not_repeat_the_notice_of_a_long_wait():
    job = waiting_for_rank_3()
    for _ in range(16):
        job.run(1)
        for leader in job.leaders():
            job.ranks[leader].exchange.resign()
    assert [notice.startswith("long wait") for notice in job.notices] == [True, True]


@pytest.mark.parametrize("per_machine", [1, 2, 4])
def test_the_others_stay_while_a_rank_is_spared(per_machine):
    job = played(*[STALL] * 4, per_machine=per_machine)
    saver, other = (job.ranks[rank].exchange for rank in (1, 3))
    saver.tell_spared(True, 0)
    job.run(10)  # The save keeps the GIL, so the rank does not say so again.
    assert other.others_spared(job.now) and not saver.others_spared(job.now)
    saver.tell_spared(False, job.now)
    job.run(1.5)
    assert not other.others_spared(job.now)


def large(shape, fault, culprit=555, **options):
    mesh = MeshJob(shape, fault, culprit, **options)
    job = PlayedJob(mesh.snapshot, mesh.world, per_machine=8, puppets=True, now=-1)
    job.run(1.5)
    for rank in job.ranks.values():
        rank.beat_by(job.now)
    job.settled = job.now + 0.1
    return job


@pytest.mark.parametrize("fault", CODES)
def test_a_large_job_gets_its_verdict(fault):
    job = large((8, 20, 4), fault, timeout=1)
    job.run(2, until=lambda: len(job.heard) == len(job.ranks))
    # No rule singles a rank out of a cycle with so many sides.
    assert job.verdicts() == {((CODES[fault], () if fault == "deadlock" else (555,)),)}


def test_no_census_competes_with_the_spread_of_a_verdict():
    job = large((8, 20, 4), "mismatch")
    job.run(2, until=lambda: job.store["run/verdicts"])
    assert job.store["run/verdicts"] and not job.store["run/census"]


def test_a_cycle_through_more_small_groups_than_a_panel_holds():
    job = large((8, 8, 16), "deadlock")
    job.run(2, until=lambda: len(job.heard) == len(job.ranks))
    assert job.verdicts() == {(("deadlock", ()),)}
    assert "rank 555 in barrier" in job.ranks[0].exchange.verdicts[0].diagnosis.summary


def test_a_long_healthy_wait_of_a_large_job_gets_few_looks():
    job = large((640,), "save", timeout=3)
    job.run(6)
    (leader,) = job.leaders()
    looks = int(job.ranks[leader].exchange.investigator.next_name().partition(".")[2]) - 1
    # Each costs the store 80 reports, which is paid for in 0.8 s. The first few come sooner.
    assert 6 <= looks <= 12
    assert job.verdicts() == {()}
    assert "waiting for rank 555" in job.notices[0] and "ranks 0-554, 556-639" in job.notices[0]


def test_one_ranks_own_verdict_reaches_a_large_job_before_its_next_beat():
    job = large((8, 256), None)
    job.ranks[2000].exchange.announce(Verdict(Diagnosis("value-mismatch", (3,), "")))
    job.ranks[2000].beat_by(job.now)
    job.run(0.8, until=lambda: len(job.heard) == len(job.ranks))
    assert job.verdicts() == {(("value-mismatch", (3,)),)}
