"""The diagnosis of what a killed job left, on made-up journals."""

import pytest
from cli_runs import BARRIER, REDUCE, mismatched, rank_of, stalled

from safe_dist._explain.runs.post_mortem import diagnose
from safe_dist._explain.runs.saved_run import RankFile, SavedRun
from safe_dist._model.snapshot import CRASHED, EXITED, RUNNING, TERMINATED


def verdict(*ranks):
    rank_files = (r if isinstance(r, RankFile) else RankFile(r, is_journal=True) for r in ranks)
    found = diagnose(SavedRun(rank_files))
    return found.code, list(found.culprits)


def waiting(rank, lasts=60, world=2, **fields):
    return rank_of(rank, world, then=REDUCE, lasts=lasts, **fields)


@pytest.mark.parametrize("state", [RUNNING, TERMINATED])
def test_the_kill_is_not_the_cause(state):
    assert verdict(*stalled(4, 2, state=state)) == ("rank-stalled", [2])
    assert verdict(*mismatched(4, 2, state=state)) == ("collective-mismatch", [2])
    assert verdict(waiting(0, 0.2, state=state), rank_of(1, 2, state=state)) == ("none", [])


def test_a_call_that_the_kill_failed_was_still_a_wait():
    assert verdict(waiting(0, failed=True), rank_of(1, 2, lasts=60)) == ("rank-stalled", [1])
    assert verdict(waiting(0, 0.2, failed=True), rank_of(1, 2)) == ("none", [])


def test_a_death_just_before_the_launchers_sigterm_is_not_called_healthy():
    assert verdict(waiting(0, 0.2, failed=True, state=TERMINATED), rank_of(1, 2)) == ("unknown", [])


@pytest.mark.parametrize(
    "excuse",
    [{"idle": 0.5}, {"idle": 20}, {"section": "save", "allowance": 7200}, {"paused": True}],
)
def test_a_slow_rank_is_not_blamed(excuse):
    assert verdict(waiting(0), rank_of(1, 2, lasts=60, **excuse)) == ("none", [])


def test_a_rank_that_worked_and_then_stuck_is_blamed():
    assert verdict(waiting(0, 1500), rank_of(1, 2, lasts=1500, idle=300)) == ("rank-stalled", [1])


def test_a_wait_as_long_as_earlier_ones_is_no_stall():
    waiter = waiting(0, 5)
    call = waiter.history[-1]._replace(position=1, before=0)
    usual = call._replace(started=waiter.history[0].ended - 6, ended=waiter.history[0].ended)
    waiter = waiter._replace(history=(usual, *waiter.history[1:]))
    assert verdict(waiter, rank_of(1, 2, lasts=5)) == ("none", [])


def test_a_call_that_everyone_made():
    assert verdict(waiting(0), waiting(1)) == ("transport-stalled", [])
    assert verdict(waiting(0, 4), waiting(1, 4)) == ("none", [])


@pytest.mark.parametrize("skew", [0, -3600, -59, 45, 3600])
def test_clocks_that_disagree_change_nothing(skew):
    far = {"host": "far", "skew": skew}
    assert verdict(waiting(0), rank_of(1, 2, **far)) == ("rank-lost", [1])
    assert verdict(waiting(0), rank_of(1, 2, lasts=60, **far)) == ("rank-stalled", [1])
    assert verdict(waiting(0), rank_of(1, 2, lasts=60, idle=0, **far)) == ("none", [])


def test_clocks_that_cannot_be_compared_prove_nobody_alive_or_lost():
    assert verdict(waiting(0, steps=0), rank_of(1, 2, steps=0, host="far")) == ("unknown", [])


@pytest.mark.parametrize("state", [RUNNING, TERMINATED])
def test_ranks_that_ended_long_before_the_rest(state):
    early = [rank_of(rank, 3, state=state) for rank in (1, 2)]
    assert verdict(waiting(0, world=3), *early) == ("rank-lost", [1, 2])
    assert verdict(waiting(0, 5, world=3, failed=True), *early) == ("rank-lost", [1, 2])


def test_a_kill_that_reaches_the_ranks_at_different_times():
    first = waiting(0, 600, world=3, state=TERMINATED)
    ranks = first, waiting(1, 630, world=3, failed=True), rank_of(2, 3, lasts=630)
    assert verdict(*ranks) == ("rank-stalled", [2])
    assert verdict(waiting(0, 6, state=TERMINATED), rank_of(1, 2, lasts=36))[1] == [1]


@pytest.mark.parametrize("lasts", [5, 4000])
@pytest.mark.parametrize("failed", [False, True])
def test_a_missing_file_blames_nobody(lasts, failed):
    assert verdict(waiting(0, lasts, failed=failed)) == ("unknown", [])


def test_a_stuck_rank_is_blamed_and_a_missing_one_is_not():
    assert verdict(*stalled(4, 1)[:3]) == ("rank-stalled", [1])


def test_missing_ranks_could_turn_a_vote():
    assert verdict(*mismatched(8, 0)[:3]) == ("collective-mismatch", [])
    assert verdict(*mismatched(8, 0)[:7]) == ("collective-mismatch", [0])


def test_a_file_that_ends_early_is_not_a_rank_that_did():
    assert verdict(waiting(0), RankFile(rank_of(1, 2), True, cut_short=True)) == ("unknown", [])
    assert verdict(waiting(0), RankFile(rank_of(1, 2), is_journal=False)) == ("unknown", [])
    copied_while_running = rank_of(1, 2, steps=10)
    assert verdict(waiting(0), copied_while_running) == ("unknown", [])


def test_the_later_of_two_accounts_counts():
    old_trace = RankFile(rank_of(1, 2, steps=5))
    assert verdict(*stalled(2, 1), old_trace) == verdict(old_trace, *stalled(2, 1))
    assert verdict(*stalled(2, 1), old_trace) == ("rank-stalled", [1])


def test_a_call_after_the_last_heartbeat_was_progress():
    late = rank_of(1, 2, lasts=59, idle=59)
    message = late.history[-1]._replace(position=0, started=late.taken + 1, ended=late.taken + 1)
    assert verdict(waiting(0), late._replace(history=(*late.history, message))) == ("none", [])


def test_ranks_that_left_by_themselves():
    assert verdict(waiting(0), rank_of(1, 2, state=EXITED)) == ("rank-exited", [1])
    crash = {"state": CRASHED, "error": "KeyError: 3"}
    assert verdict(rank_of(0, 2, state=EXITED), rank_of(1, 2, **crash)) == ("rank-crashed", [1])
    assert verdict(rank_of(0, 2, state=EXITED), rank_of(1, 2, state=EXITED)) == ("none", [])


def test_a_tie_blames_nobody():
    assert verdict(waiting(0), rank_of(1, 2, then=BARRIER, lasts=60)) == ("collective-mismatch", [])


def test_a_difference_older_than_the_records_is_not_called_healthy():
    other = rank_of(1, 2)
    history = tuple(call._replace(before=call.before + 1) for call in other.history[10:])
    other = other._replace(history=history, groups=(other.groups[0]._replace(digest=1),))
    assert verdict(rank_of(0, 2), other) == ("unknown", [])


def test_ranks_that_are_gone_or_suspended_are_not_called_working():
    signalled = [rank_of(rank, 3, state=TERMINATED) for rank in (1, 2)]
    assert verdict(RankFile(waiting(0, world=3), True, lives=True), *signalled) == ("unknown", [])
    stopped = (RankFile(waiting(r, 1, silent=60, process="stopped"), True, True) for r in (0, 1))
    assert verdict(*stopped) == ("unknown", [])
