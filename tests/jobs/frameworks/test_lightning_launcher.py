"""Lightning's own launcher starts the other ranks from rank 0."""

import importlib.util
import sys
from pathlib import Path

import pytest
from jobs import run_command

SCRIPT = Path(__file__).parents[3] / "examples" / "lightning" / "train.py"


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="needs lightning")
@pytest.mark.patient
def test_the_job_ends_with_the_verdict_and_no_traceback():
    outcome = run_command([sys.executable, SCRIPT, "--mistake"])
    finding = outcome.finding("collective-mismatch")
    last_lines = "\n".join(outcome.output.splitlines()[-8:])
    assert finding["summary"] in last_lines and "  fix: " in last_lines, outcome.output
    assert "Traceback" not in outcome.output and outcome.statuses != [0]
