import subprocess
import sys
from datetime import timedelta

import pytest
import torch.distributed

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
