"""Which of several deaths is the first, where their signals are no longer known."""

from types import SimpleNamespace

import pytest

from safe_dist._model import codec
from safe_dist._model.calls import Operation, Record, Site
from safe_dist._model.messages import Config, Hello
from safe_dist._model.snapshot import DEAD, TERMINATED, Snapshot, Wait
from safe_dist._monitor.node import Node


class DeadRank(SimpleNamespace):
    died = True
    exit_status = None

    def finish(self, details):
        self.final = self.heartbeat = details


@pytest.mark.parametrize(("seen_alive", "first"), [(True, 0), (False, 2)])
def test_the_sockets_give_the_order_only_if_the_monitor_saw_them_close(seen_alive, first):
    node = Node(Hello(codec.encode_snapshot(Snapshot(0, 3)), Config()), None, None)
    failed = Wait(Record("0", 1, Operation("all_reduce"), Site()), failed=True)
    for rank in range(3):
        dead = node.ranks[rank] = DeadRank(disconnected_at=rank / 2, was_seen_alive=seen_alive)
        dead.finish(Snapshot(rank, 3, state=DEAD, waits=() if rank == 2 else (failed,)))
    node.classify_deaths()
    states = [dead.final.state for dead in node.ranks.values()]
    assert states == [DEAD if rank == first else TERMINATED for rank in range(3)]


def test_a_rank_that_dies_alone_inside_a_call_is_not_taken_for_terminated():
    node = Node(Hello(codec.encode_snapshot(Snapshot(0, 3)), Config()), None, None)
    wait = Wait(Record("0", 1, Operation("all_reduce"), Site()))
    dead = node.ranks[0] = DeadRank(disconnected_at=0.0, was_seen_alive=False)
    dead.finish(Snapshot(0, 3, state=DEAD, waits=(wait,)))
    node.classify_deaths()
    assert dead.final.state == DEAD
