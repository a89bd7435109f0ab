"""`SAFE_DIST=1 torchrun ...` on scripts that do not mention safe_dist."""

import importlib.util
import json
import runpy
import sys
from pathlib import Path

import pytest
from jobs import run, run_command, torchrun

SCRIPT = Path(__file__).with_name("unedited.py")


def stock(rank, framework):
    sys.argv = [str(SCRIPT), framework]
    runpy.run_path(str(SCRIPT))
    return json.loads(Path(f"result-{rank}").read_text())


@pytest.mark.parametrize(
    ("framework", "package"),
    [("plain", "torch"), ("trainer", "transformers"), ("lightning", "lightning")],
)
@pytest.mark.patient
def test_a_healthy_run_is_watched_and_gives_the_same_weights(framework, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    offline = {"HF_HUB_OFFLINE": "1", "LOCAL_WORLD_SIZE": "2"}
    without = run(stock, start=None, args=(framework,), env=offline, limit=120).healthy()
    switches = offline | {"SAFE_DIST": "1", "SAFE_DIST_TIMEOUT": "7m"}
    watched = run_command([*torchrun(2), SCRIPT, framework], env=switches).healthy()
    assert watched.results == without.results and len(watched.results) == 2
    assert "safe-dist" not in without.output and watched.output.count("safe-dist:") == 1
    assert "watching this job: world size 2, backend gloo, timeout 7m" in watched.output


@pytest.mark.patient
def test_a_fault_is_diagnosed():
    outcome = run_command([*torchrun(2), SCRIPT, "mismatch"], env={"SAFE_DIST": "1"})
    outcome.stopped("collective-mismatch", None, "int32", "float32", "in mismatch")
