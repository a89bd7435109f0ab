"""A user's program for what commit b95e371 added to 0.1.0. Every later release must pass it.

It uses only what that commit documents, and relies on no wording that may change.
"""

import inspect
import json
import pickle
import re
import subprocess
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import Job, clean_environment, run, run_command, signal_ready
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import safe_dist

SAVED = Path(__file__).parents[2] / "formats" / "b95e371"
ADDED_KEYS = ["hosts", "time", "step", "retry"]


def environment(folder):
    return clean_environment() | {"TMPDIR": str(folder)}


def command(*arguments, cwd, status, **options):
    """Runs it where it can see no other job, checks its exit status and returns its output."""
    options = {"env": environment(cwd), "capture_output": True, "text": True} | options
    line = [sys.executable, "-m", "safe_dist", *map(str, arguments)]
    done = subprocess.run(line, cwd=cwd, timeout=60, **options)
    assert done.returncode == status, (done.stdout, done.stderr)
    return done.stdout


def answer(*arguments, **options):
    return json.loads(command(*arguments, "--json", **options))


def train(batches, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()


def reported():
    return safe_dist.any_rank(any(Path().glob("safe_dist_reports/*/finding-1.json")))


# The names


def test_a_findings_added_fields():
    assert list(inspect.signature(safe_dist.Finding).parameters)[5:9] == ADDED_KEYS
    finding = safe_dist.Finding("deadlock", "error", [1], "a headline", "a report")
    assert [getattr(finding, key) for key in ADDED_KEYS] == [[], "", None, None]


def test_callbacks_get_the_finding_that_is_saved_before_the_script_gets_its_error():
    def body(rank):
        heard = []
        safe_dist.on_finding(callback=heard.append)
        safe_dist.init("gloo", on_error="raise")

        @safe_dist.on_finding
        def also(finding):
            heard.append(finding)

        train([torch.full([2], rank + 1.0)] * 3, DistributedDataParallel(torch.nn.Linear(2, 2)))
        with pytest.raises(safe_dist.DistributedError) as caught:
            dist.barrier() if rank else dist.broadcast(torch.ones(1), 0)
        assert heard == [caught.value.finding] * 2 and callable(also)
        return {key: getattr(heard[0], key) for key in ADDED_KEYS}

    outcome = run(body, start=None)
    saved = outcome.finding("collective-mismatch")
    assert outcome.statuses == [0, 0], outcome.output
    for fields in (saved, *outcome.results):
        assert (fields["step"], fields["retry"], type(fields["hosts"])) == (3, False, list)
        assert datetime.fromisoformat(fields["time"]).tzinfo


def test_a_recoverable_error_leaves_the_script_its_course_and_names_the_host():
    def body(rank):
        if rank:
            return None
        with pytest.raises(safe_dist.DistributedError) as caught:
            dist.barrier()
        time.sleep(1.5)
        return len(caught.value.finding.hosts)

    outcome = run(body, grace=0.2)
    assert (outcome.statuses, outcome.results) == ([0, 0], [1, None]), outcome.output


def test_mmengines_key():
    def body(rank):
        from mmengine.config import Config
        from mmengine.runner import Runner

        config = Config({"work_dir": "work", "safe_dist": {"timeout": "7m"}})
        runner = Runner(torch.nn.Linear(2, 2), "work", cfg=config)
        dist.init_process_group("gloo")
        return [type(hook).__name__ for hook in runner.hooks].count("SafeDistHook")

    pytest.importorskip("mmengine")
    outcome = run(body, 1, start=None).healthy()
    assert outcome.results == [1] and "timeout 7m" in outcome.output


# The settings and variables


def test_the_added_settings():
    settings = safe_dist.Settings
    assert settings().max_idle is None and not settings().ignore
    assert settings(max_idle="1h").max_idle == timedelta(hours=1)
    for ignore in ("straggler,job-stalled", ["straggler", "job-stalled"]):
        assert set(settings(ignore=ignore).ignore) == {"straggler", "job-stalled"}
    with pytest.raises(ValueError):
        settings(ignore="deadlock")


@pytest.mark.parametrize("variable", ["SAFE_DIST_MAX_IDLE", "SAFE_DIST_IGNORE", "SAFE_DIST_TAP"])
def test_each_added_variable_is_read(monkeypatch, variable):
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(ValueError, match=variable):
        safe_dist.init("gloo")


def test_the_choice_of_tap_and_the_debug_log():
    def variables(rank):
        return {"SAFE_DIST_TAP": ("auto", "python")[rank], "SAFE_DIST_DEBUG": str(rank)}

    def body(rank):
        dist.barrier()

    outcome = run(body, env=variables)
    assert (outcome.statuses, outcome.findings) == ([0, 0], [])
    logs = [(outcome.folder / f"log-{rank}").read_text() for rank in (0, 1)]
    assert ["debug" in log for log in logs] == [False, True]


# The finding codes


def data_repeats(rank):
    rows = torch.arange(64.0).view(32, 2).sin()
    loader = DataLoader(rows, 4, sampler=DistributedSampler(rows))
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    while not reported():
        train(loader, model)


def straggler(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    while not reported():
        time.sleep(0.03 if rank else 0.005)
        train([torch.full([2], rank + 1.0)], model)


def job_stalled(rank):
    time.sleep(600)


@pytest.mark.parametrize(
    ("fault", "severity", "settings"),
    [
        (data_repeats, "warning", {}),
        (straggler, "warning", {"warn_after": 0.3}),
        (job_stalled, "error", {"max_idle": 1, "ignore": "job-stalled"}),
    ],
)
def test_each_added_fault_keeps_its_code(fault, severity, settings):
    outcome = run(fault, grace=0.5, **settings)
    assert outcome.finding(fault.__name__.replace("_", "-"))["severity"] == severity
    assert any(outcome.statuses) == (severity == "error")


@pytest.mark.parametrize("code", ["data-repeats", "straggler", "job-stalled", "hardware-error"])
def test_each_added_code_has_its_page(code, tmp_path):
    page = answer("explain", code, cwd=tmp_path, status=0)
    assert page["code"] == code and page.keys() >= {"severity", "summary", "retry"}


def test_a_log_of_faulty_hardware(tmp_path):
    log = "[rank1]: RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
    reading = answer("explain", "-", cwd=tmp_path, status=1, input=log)
    assert (reading["code"], reading["retry"]) == ("hardware-error", True)
    assert reading.keys() >= {*ADDED_KEYS}


# The command


def test_explain_gives_the_added_keys_of_what_the_commit_saved(tmp_path):
    saved = json.loads((SAVED / "finding-1.json").read_text())
    explained = answer("explain", SAVED, cwd=tmp_path, status=1)
    assert [explained[key] for key in ADDED_KEYS] == [saved[key] for key in ADDED_KEYS]


def test_explain_and_timeline_read_flight_recorder_dumps(tmp_path):
    for rank, name in enumerate(["broadcast", "all_reduce", "all_reduce"]):
        entry = {
            "record_id": 0,
            "process_group": ("0", "default_pg"),
            "collective_seq_id": 1,
            "profiling_name": f"nccl:{name}",
            "time_created_ns": 1_700_000_000 * 10**9,
            "input_sizes": [[4]],
            "input_dtypes": ["Float"],
            "output_sizes": [[4]],
            "output_dtypes": ["Float"],
            "state": "scheduled",
            "retired": False,
        }
        groups = {"0": {"name": "0", "desc": "default_pg", "ranks": "[0, 1, 2]"}}
        dump = {"version": "2.10", "pg_config": groups, "entries": [entry]}
        (tmp_path / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    explained = answer("explain", tmp_path, cwd=tmp_path, status=1)
    assert (explained["code"], explained["culprits"]) == ("collective-mismatch", [0])
    assert answer("timeline", tmp_path, cwd=tmp_path, status=0)["traceEvents"]


METRICS = """
    runs world_size rank_steps_total rank_batches_total rank_calls_total rank_idle_seconds
    rank_waiting_seconds rank_state
"""


def test_status_for_prometheus_and_for_watching(tmp_path):
    def body(rank):
        dist.barrier()
        signal_ready()
        time.sleep(600)

    assert "safe_dist_runs 0" in command("status", "--prometheus", cwd=tmp_path, status=0)
    with Job(body) as job:
        job.ready()
        metrics = command("status", job.folder / "tmp", "--prometheus", cwd=tmp_path, status=0)
        watch = f'"$0" -m safe_dist status "{job.folder}/tmp" --watch --json | head -2'
        frames = run_command(["sh", "-c", watch, sys.executable], limit=30).output.splitlines()
    assert {*re.findall(r"^safe_dist_(\w+)", metrics, re.MULTILINE)} >= {*METRICS.split()}
    assert len(frames) == 2
    for frame in frames:
        (seen,) = json.loads(frame)["runs"]
        assert seen["host"] and seen["findings"] == []


def test_build_tap_without_a_compiler(tmp_path):
    variables = environment(tmp_path) | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "absent"}
    assert "--json" in command("build-tap", "--help", cwd=tmp_path, status=0)
    assert not command("build-tap", "--json", cwd=tmp_path, status=2, env=variables)
