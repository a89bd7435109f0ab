"""A finding tells a program where, when and at which step, and whether a restart may help."""

import dataclasses
import json
import os
import pickle
import signal
import socket
import sys
import time
from datetime import datetime
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import run

import safe_dist
from safe_dist._cli.main import main
from safe_dist._diagnose.circumstances import with_circumstances
from safe_dist._model import codec
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import Snapshot, Training
from safe_dist._report.files import load_finding
from safe_dist._report.text import render

RELEASED = Path(__file__).parents[2] / "formats" / "1" / "finding-1.json"
RELEASED_PICKLE = (
    b"csafe_dist._model.finding\nFinding\np0\n0ccopyreg\n__newobj__\n(g0\ntR(dVcode\nVdeadlock\n"
    b"sVseverity\nVerror\nsVculprits\n(lI1\nasVsummary\nVs\nsVtext\nVt\nsb."
)
KEYS = ("hosts", "time", "step", "retry")


def test_what_the_release_saved_or_pickled_gets_defaults():
    old = load_finding(RELEASED)
    assert (old.hosts, old.time, old.step, old.retry) == ([], "", None, False)
    unpickled = pickle.loads(RELEASED_PICKLE)
    assert unpickled == safe_dist.Finding("deadlock", "error", [1], "s", "t")
    assert dataclasses.asdict(unpickled)["hosts"] == []


@pytest.mark.parametrize("damage", [{"hosts": "a"}, {"retry": "false"}, {"step": "3"}, {"time": 1}])
def test_a_key_of_the_wrong_type_is_refused(tmp_path, damage):
    (path := tmp_path / "f.json").write_text(json.dumps(json.loads(RELEASED.read_text()) | damage))
    with pytest.raises(codec.UnreadableError, match="damaged finding"):
        load_finding(path)


def test_a_diagnosis_overrides_its_code_on_every_rank():
    sent = Diagnosis("value-mismatch", (), "s", retry_override=True, level="warning")
    finding = render(codec.decode(Diagnosis, codec.dumps(sent)))
    assert (finding.severity, finding.retry) == ("warning", True)
    assert finding.text.startswith("safe-dist: warning[value-mismatch]")


@pytest.mark.parametrize(
    ("error", "retry"),
    [("RuntimeError: CUDA error: uncorrectable ECC error encountered", True), ("KeyError", None)],
)
def test_a_crash_is_worth_a_retry_if_the_hardware_caused_it(error, retry):
    ranks = {
        rank: Snapshot(rank, 3, f"node{rank}", error=error, training=Training(steps=9 - rank))
        for rank in range(3)
    }
    found = with_circumstances(Diagnosis("rank-crashed", (1,), "s"), ranks)
    assert (found.hosts, found.step, found.retry) == (("node1",), 8, retry)


def fails_after_three_steps(rank, how):
    socket.gethostname = lambda: f"node{rank}"
    safe_dist.init("gloo", grace=0.5)
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    for _ in range(3):
        optimizer.step()
    dist.barrier()
    if how == "guard":
        safe_dist.check_same({"seed": rank // 2})
    if rank == 2:
        time.sleep(0.6)  # A rank that is killed has told its steps only up to its last heartbeat.
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
        os.kill(os.getpid(), signal.SIGKILL if how == "killed" else signal.SIGUSR1)
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "code", "retry"),
    [
        ("killed", "rank-lost", True),
        ("preempted", "rank-exited", True),
        ("guard", "value-mismatch", False),
    ],
)
def test_the_file_and_explain_have_the_keys(how, code, retry, capsys):
    began = int(time.time())
    outcome = run(fails_after_three_steps, 3, args=[how], start=None)
    finding = outcome.finding(code, [2])
    assert (finding["hosts"], finding["step"], finding["retry"]) == (["node2"], 3, retry)
    assert began <= datetime.fromisoformat(finding["time"]).timestamp() <= time.time()
    main(["explain", "--json", str(outcome.folder / "safe_dist_reports")])
    explained = json.loads(capsys.readouterr().out)
    assert [explained[key] for key in KEYS] == [finding[key] for key in KEYS]
