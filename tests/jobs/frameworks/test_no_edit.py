"""`SAFE_DIST=1 torchrun ...` on scripts that do not mention safe_dist."""

import importlib.util
from pathlib import Path

import pytest
from jobs import run, run_command, run_script, torchrun

SCRIPT = Path(__file__).with_name("unedited.py")


@pytest.mark.parametrize(
    ("framework", "package"),
    [("plain", "torch"), ("trainer", "transformers"), ("lightning", "lightning")],
)
@pytest.mark.patient
def test_a_healthy_run_is_watched_and_gives_the_same_weights(framework, package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    env = {"HF_HUB_OFFLINE": "1", "LOCAL_WORLD_SIZE": "2", "SAFE_DIST_TIMEOUT": "7m"}
    without = run_script(SCRIPT, framework, env=env).healthy()
    watched = run_script(SCRIPT, framework, switch="1", env=env).healthy()
    assert watched.results == without.results and len(watched.results) == 2
    assert "safe-dist" not in without.output and watched.output.count("safe-dist:") == 1
    assert "watching this job: world size 2, backend gloo, timeout 7m" in watched.output


@pytest.mark.patient
def test_a_fault_is_diagnosed_under_torchrun():
    outcome = run_command([*torchrun(2), SCRIPT, "mismatch"], env={"SAFE_DIST": "1"})
    outcome.stopped("collective-mismatch", None, "int32", "float32", "in mismatch")


@pytest.mark.patient
def test_a_word_that_is_no_switch_gets_one_notice_from_the_whole_launch():
    outcome = run_command([*torchrun(2), SCRIPT, "plain"], env={"SAFE_DIST": "enabled"}).healthy()
    (notice,) = [line for line in outcome.output.splitlines() if "safe-dist" in line]
    assert "SAFE_DIST='enabled', which is not a switch" in notice


@pytest.mark.patient
def test_that_notice_comes_where_safe_dist_is_imported_but_not_started():
    def body(rank):
        import safe_dist

        assert safe_dist.any_rank(rank)

    output = run(body, start="stock", switch="enabled").healthy().output
    assert output.count("safe-dist:") == output.count("SAFE_DIST='enabled'") == 1


@pytest.mark.patient
def test_the_start_up_line_leaves_a_job_that_started_safe_dist_to_it():
    def body(rank):
        return rank

    for start, stands_down in (("stock", True), ("safe", False)):
        outcome = run(body, start=start, switch="enabled", env={"SAFE_DIST_DEBUG": "1"})
        assert outcome.results == [0, 1]
        assert ("standing down: SAFE_DIST is not a switch" in outcome.output) == stands_down
