"""A section's opening waits for the watchdog, but not at every step."""

import threading

from safe_dist._rank.watch import openings
from safe_dist._rank.watch.openings import Openings


def test_openings_that_come_thick_and_fast_are_rationed(monkeypatch):
    def beat():
        with gate.held() as awaited:
            told.append((clock, awaited))

    told = []
    gate = Openings(0.25, beat)
    monkeypatch.setattr(openings.time, "monotonic", lambda: clock)
    for clock in range(1000, 1100):  # noqa: B007
        gate.tell()
    times = [*range(1000, 1008), *range(1010, 1100, 10)]
    assert told == [(when, True) for when in times]


def test_a_watchdog_that_does_not_come_holds_nobody_for_good():
    thread = threading.Thread(target=Openings(0.25, lambda: None).tell, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()
