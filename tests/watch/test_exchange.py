"""The exchange, with a store in memory and a clock that only the test moves."""

import random

import pytest
from programs import Program, Step
from simulation import Simulation

from safe_dist._model import codec
from safe_dist._model.calls import Operation
from safe_dist._model.protocol import initial_keys
from safe_dist._store.thread import deliver
from safe_dist._watch.exchange import Exchange
from safe_dist._watch.investigator import Inquiry

SUM = Operation("all_reduce", 1, "float32", (1,), reduce="sum")
STEP = 0.01


class MemoryStore(dict):
    def read(self, keys):
        return [self[key] for key in keys]

    def put(self, values):
        self.update({key: value.encode() for key, value in values.items()})

    def append(self, key, text):
        self[key] += text.encode()


class Rank:
    """This does what the watchdog does at each beat, for a rank that stays as it is described."""

    def __init__(self, details, notices):
        self.exchange = Exchange("run", details.rank, details.world, notices.append)
        self.details = details._replace(run="run")
        self.suspicious = bool(details.waits)
        self.answers_from = 0.0
        self.due = 0.0

    def plan(self, now):
        exchange = self.exchange
        waits = tuple(wait._replace(age=wait.age + now) for wait in self.details.waits)
        details = self.details._replace(waits=waits, taken=now)
        if exchange.request and now >= self.answers_from:
            exchange.answer(details, now)
        heartbeat = exchange.stamp(details._replace(history=()))
        text = codec.encode_snapshot(heartbeat)
        return exchange.plan(heartbeat, text, exchange.ring_peers(heartbeat), self.suspicious, now)

    def absorb(self, values, now):
        self.exchange.absorb(values, Inquiry(warn_after=5), now)
        self.due = now + self.exchange.pause(now, waiting=False)


class World:
    def __init__(self, *steps, age=1.0):
        simulation = Simulation(Program([tuple(range(len(steps)))], list(steps)), 0)
        while simulation.step():
            pass
        self.store = MemoryStore(dict.fromkeys(initial_keys("run", len(steps)), b""))
        self.notices = []
        self.ranks = [Rank(details, self.notices) for details in simulation.snapshots(age)]
        self.now = 0.0

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self.now < end and not until():
            self.now += STEP
            for rank in [rank for rank in self.ranks if rank.due <= self.now]:
                rank.absorb(deliver(self.store, rank.plan(self.now)), self.now)

    def leaders(self):
        return [rank for rank in self.ranks if rank.exchange.lease.held]

    def verdicts(self):
        """This returns each different list of verdicts that some rank holds."""
        lists = (rank.exchange.verdicts for rank in self.ranks)
        return {tuple((v.diagnosis.code, v.diagnosis.culprits) for v in found) for found in lists}


def call(operation=SUM):
    return [Step("call", 1, 0, operation)]


STALL = [Step("stall", 1)]
ODD = call(SUM._replace(dtype="int32"))


def waiting_for_rank_3():
    return World(call(), call(), call(), STALL)


def test_a_healthy_job_has_no_leader():
    world = World(*[call() + STALL] * 4)
    world.run(5, until=world.leaders)
    assert (world.leaders(), world.verdicts(), world.store["run/lead"]) == ([], {()}, b"")


@pytest.mark.parametrize("seed", range(20))
def test_one_leader_gives_one_verdict_to_all(seed):
    rng = random.Random(seed)
    culprit = rng.randrange(5)
    world = World(*[ODD if rank == culprit else call() for rank in range(5)])
    for rank in world.ranks:
        rank.due = rng.random() / 4
    world.run(2)
    assert world.verdicts() == {(("collective-mismatch", (culprit,)),)}


def test_of_ranks_that_claim_at_once_one_leads():
    world = waiting_for_rank_3()
    for _ in range(6):
        # Every rank reads before any has written.
        batches = [rank.plan(world.now) for rank in world.ranks]
        answers = [deliver(world.store, batch._replace(puts={})) for batch in batches]
        for rank, batch, values in zip(world.ranks, batches, answers, strict=True):
            world.store.put(batch.puts)
            rank.absorb(values, world.now)
        assert len(world.leaders()) <= 1
    assert len(world.leaders()) == 1


def test_of_two_leaders_the_higher_gives_way():
    world = waiting_for_rank_3()
    world.ranks[1].exchange.lease.held = world.ranks[2].exchange.lease.held = True
    world.run(1)
    assert world.leaders() == [world.ranks[1]]


def test_another_rank_takes_over_from_a_leader_that_dies():
    world = World(call(), call(), call(), STALL, age=57)
    world.run(1)
    (leader,) = world.leaders()
    world.ranks.remove(leader)
    world.run(0.4)
    assert world.leaders() == []
    world.ranks[-1].details = world.ranks[-1].details._replace(idle=100)
    world.run(4)
    assert world.verdicts() == {(("rank-stalled", (3,)),)}


def test_a_leader_resigns_when_nothing_is_left_to_watch():
    world = waiting_for_rank_3()
    world.run(1)
    assert world.leaders()
    for rank in world.ranks:
        rank.details = rank.details._replace(waits=())
        rank.suspicious = False
    world.run(1)
    assert (world.leaders(), world.store["run/lead"]) == ([], b"")


def test_a_deadlock_is_not_declared_until_every_rank_in_it_has_answered():
    world = World(*[call(Operation("recv", 1, "float32", peer=1 - rank)) for rank in range(2)])
    world.ranks[1].answers_from = 5
    world.run(5)
    assert world.verdicts() == {()}
    world.run(3)
    assert world.verdicts() == {(("deadlock", ()),)}


def test_an_answer_to_an_earlier_request_does_not_count():
    world = World(*[call(Operation("recv", 1, "float32", peer=1 - rank)) for rank in range(2)])
    late = world.ranks[1]
    late.answers_from = float("inf")
    stale = codec.encode_snapshot(late.details._replace(answered="run:0.0"))
    world.store.put({"run/detail/1": stale})
    world.run(5)
    assert world.verdicts() == {()}


def test_new_leaders_do_not_repeat_the_notice_of_a_long_wait():
    world = waiting_for_rank_3()
    for _ in range(16):
        world.run(1)
        for leader in world.leaders():
            leader.exchange.resign()
            leader.due = world.now + 0.3
    assert [notice.startswith("long wait") for notice in world.notices] == [True, True]


def test_the_others_stay_while_a_rank_is_spared():
    world = World(STALL, STALL)
    saver, other = (rank.exchange for rank in world.ranks)
    saver.tell_spared(True)
    world.run(10)  # The save keeps the GIL, so the rank does not say so again.
    assert other.others_spared(world.now) and not saver.others_spared(world.now)
    saver.tell_spared(False)
    world.run(1.5)
    assert not other.others_spared(world.now)
