"""These rules say how long a SIGTERM is put off."""

import time
from types import SimpleNamespace
from unittest import mock

import pytest

from safe_dist import Settings
from safe_dist._stop import spared, termination


@pytest.mark.parametrize(("since_the_signal", "dies"), [(50, False), (70, True)])
def test_a_save_that_began_after_the_signal_has_section_timeout(
    monkeypatch, since_the_signal, dies
):
    monkeypatch.setattr(termination, "deferral", deferral := mock.Mock())
    monkeypatch.setattr(termination, "doing", lambda: {1: spared.SAVE})
    recorder = SimpleNamespace(settings=Settings(section_timeout=60))
    ending = termination.Termination(recorder, SimpleNamespace(errors=(), fatal=None))
    ending.since = time.monotonic() - since_the_signal
    ending.consider(spared=False, trouble=False, waiting=False)
    assert deferral.die.called == dies
    deferral.hold.assert_called_once_with(not dies)
