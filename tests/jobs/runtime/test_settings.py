import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch.distributed
from jobs import run

import safe_dist
from safe_dist import Settings
from safe_dist._settings import resolve, unknown_variables


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("90s", 90),
        ("10 min", 600),
        (" 1H30M\r\n", 5400),
        ("1:30:00", 5400),
        ("1 day, 0:00:01", 86401),
        ("2.5", 2.5),
        ("1e3", 1000),
        ("250ms", 0.25),
        (7, 7),
        (timedelta(hours=2), 7200),
    ],
)
def test_durations(value, seconds):
    assert Settings(timeout=value).timeout == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    "value", ["soon", "10 parsecs", "1,5s", "", -1, 0, True, float("nan"), 1e99, []]
)
def test_bad_durations_name_the_setting(value):
    with pytest.raises(ValueError, match="timeout="):
        Settings(timeout=value)


def test_a_wrong_key_or_value_gets_the_nearest_right_one():
    with pytest.raises(ValueError, match="did you mean 'warn_after'"):
        Settings(warnafter=3)
    with pytest.raises(ValueError, match="did you mean 'raise'"):
        Settings(on_error="rase")
    with pytest.raises(ValueError, match="did you mean 'timeout'"):
        safe_dist.init("gloo", timout=3)
    with pytest.raises(ValueError, match="SAFE_DIST_GRACE='x'"):
        resolve({}, {"SAFE_DIST_GRACE": "x"})
    assert "SAFE_DIST_TIMEOUT" in unknown_variables({"SAFE_DIST_TIMOUT": "1"})[0]


@pytest.mark.parametrize(
    "value",
    [
        ["non-finite", "value-mismatch"],
        ("non-finite", "value-mismatch"),
        {"non-finite", "value-mismatch"},
        ["non-finite, value-mismatch"],
        "non-finite,value-mismatch,",
        " Non-Finite  value-mismatch\r\n",
        "['non-finite', \"value-mismatch\"]",
    ],
)
def test_codes_to_ignore_as_users_type_them(value):
    assert Settings(ignore=value).ignore == {"non-finite", "value-mismatch"}
    assert resolve({}, {"SAFE_DIST_IGNORE": str(value)}) == Settings(ignore=value)
    assert resolve({"ignore": []}, {"SAFE_DIST_IGNORE": str(value)}).ignore == set()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("replica_drift", "'replica_drift' is not a code; did you mean 'replica-drift'"),
        (["non-finite", "deadlock"], "'deadlock' is not a warning, so it stays on; choose from"),
        ("all", "'all' is not a code; choose from .*non-finite"),
        (True, "ignore=True is not a list of codes"),
        ({"non-finite": False}, "is not a list of codes"),
        ([None], "is not a list of codes"),
    ],
)
def test_only_warnings_can_be_ignored(value, words):
    with pytest.raises(ValueError, match=words):
        Settings(ignore=value)


def test_an_ignored_warning_is_not_given_and_an_error_with_its_code_still_is():
    def body(rank):
        torch.distributed.all_reduce(torch.tensor([float("nan") if rank else 1.0]))
        time.sleep(1.5)
        safe_dist.check_same({"seed": rank})

    outcome = run(body, check_finite=True, ignore="non-finite value-mismatch")
    outcome.stopped("value-mismatch")
    assert "non-finite" not in outcome.output


@pytest.mark.parametrize("value", [None, False, 0, "off", " None\n"])
def test_max_idle_can_be_turned_off_over_its_variable(value):
    expected = timedelta(hours=1) if value is None else None
    assert resolve({"max_idle": value}, {"SAFE_DIST_MAX_IDLE": "1h"}).max_idle == expected
    with pytest.raises(ValueError, match="max_idle=True is not a duration"):
        Settings(max_idle=True)


def test_a_keyword_beats_its_variable():
    settings = resolve({"timeout": 5}, {"SAFE_DIST_TIMEOUT": "9", "SAFE_DIST_STRICT": "on"})
    assert (settings.timeout, settings.strict) == (timedelta(seconds=5), True)


def test_it_stands_in_for_torch_distributed():
    assert safe_dist.init_process_group is safe_dist.init
    assert safe_dist.isend is torch.distributed.isend
    assert safe_dist.ReduceOp is torch.distributed.ReduceOp
    assert all(hasattr(safe_dist, name) for name in safe_dist.__all__)
    assert not hasattr(safe_dist, "no_such_name")


def test_importing_does_not_import_torch():
    code = "import sys, safe_dist; safe_dist.Settings(grace=1); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
