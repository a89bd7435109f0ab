"""Arguments, files and output."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cli_runs import RUN, mismatched, rank_of, saved, site, stalled

from safe_dist import __version__
from safe_dist._model.finding import Diagnosis
from safe_dist._model.snapshot import DEAD, TERMINATED
from safe_dist._report.files import save_finding

LATER = "20260203-040506-012345"
TIMEOUT = (
    "[rank1]:[E ProcessGroupNCCL.cpp:563] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=600000) ran for "
    "600001 milliseconds before timing out.\n"
)


def command(*arguments, env=None, **options):
    environment = os.environ | {"TMPDIR": os.path.abspath("tmp")} | (env or {})
    line = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(line, env=environment, text=True, timeout=60, **options)


def test_no_command_imports_torch(cli):
    saved(mismatched(3, 1), Path("runs"))
    for line in ("--version", "status", "explain runs --calls", "timeline runs", "explain -"):
        done = command("-X", "importtime", "-m", "safe_dist", *line.split(), input=TIMEOUT)
        imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
        assert done.stdout and "safe_dist._cli.main" in imported and "torch" not in imported
        assert ("xopen" in imported) == ("charset_normalizer" in imported) == (line == "explain -")


def test_help_and_version(cli):
    assert cli("--version").out == f"safe-dist {__version__}\n"
    for words in ((), ("explain",), ("status",), ("timeline",)):
        assert "exit status" in cli(*words, "--help").out
    assert cli().status == 2


def test_logs(cli):
    Path("job.log").write_text(TIMEOUT)
    answer = cli("explain", "job.log", "--json")
    assert answer.status == 1 and answer.json["found"] and answer.json["format"] == 1
    Path("quiet.log").write_text("epoch 1 done\n")
    assert cli("explain", "quiet.log").status == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain dedlock", "did you mean deadlock?"),
        ("explain deadlock runs", "give the code deadlock alone"),
        ("explain nothing.log", "nothing.log does not exist"),
        ("explain reports", "made only when there is something to report"),
        ("explain tmp", "name the log files themselves"),
        ("explain binary", "not a text log"),
        ("explain binary runs", "separately"),
        ("explain binary --calls", "need traces, journals or dumps"),
        ("explain runs --run 1999", f"no run is named like '1999'; there are {RUN}"),
        ("explain trace-0.jsonl", "trace-0.jsonl: format 9 needs another release"),
        ("timeline binary", "is not a folder, or a finding"),
        ("timeline runs -o no/page.html", "cannot write no/page.html: No such file"),
        ("status binary", "is not a folder"),
    ],
)
def test_bad_input_is_named(cli, line, message):
    saved(stalled(2, 1), Path("runs"))
    Path("binary").write_bytes(bytes(range(256)))
    Path("trace-0.jsonl").write_text('{"format": 9, "snapshot": []}\n')
    answer = cli(*line.split())
    assert (answer.status, answer.out) == (2, "") and message in answer.err


@pytest.mark.parametrize("verb", ["explain", "timeline"])
@pytest.mark.parametrize("name", ["trace-0.jsonl", "finding-1.json", "safe_dist-run-0.journal"])
def test_a_huge_file_is_refused_unread(cli, verb, name):
    Path(name).touch()
    os.truncate(name, 3 << 30)
    answer = cli(verb, name)
    assert (answer.status, answer.out) == (2, "") and f"{name}: it is over 16 MiB" in answer.err


def test_a_huge_file_spoils_neither_its_run_nor_status(cli):
    saved(mismatched(3, 1), Path("runs"))
    for path in (Path("runs", RUN, "trace-3.jsonl"), Path("tmp", f"safe_dist-{RUN}-error.printed")):
        path.touch()
        os.truncate(path, 3 << 30)
    found = cli("explain", "runs", "--json").json
    assert found["culprits"] == [1] and "trace-3.jsonl: it is over 16 MiB" in found["text"]
    assert cli("status").status == 3


def test_running_out_of_memory_is_no_traceback(cli, monkeypatch):
    monkeypatch.setattr("safe_dist._explain.runs.loading.decode_snapshot", lambda _: bytes(1 << 60))
    saved(stalled(2, 1), Path("runs"))
    answer = cli("explain", "runs")
    assert answer.status == 2 and "out of memory" in answer.err


def test_the_latest_of_several_runs_is_explained(cli, monkeypatch):
    saved(mismatched(3, 1, run=LATER), Path("elsewhere"))
    saved(stalled(3, 2), Path("elsewhere"))
    monkeypatch.setenv("SAFE_DIST_REPORT_DIR", "elsewhere")
    found = cli("explain", "--json").json
    assert (found["run"], found["culprits"]) == (LATER, [1]) and RUN in found["text"]
    assert cli("explain", "--json", "--run", "abcdef").json["culprits"] == [2]


def test_folders_gathered_from_machines_are_one_run(cli):
    diagnosis = Diagnosis("rank-stalled", (2,), "rank 2 is stuck")
    for host, snapshots in (("a", stalled(4, 2)[:2]), ("b", stalled(4, 2)[2:])):
        save_finding(diagnosis, time.time(), saved(snapshots, Path("original", host)) / RUN, 1)
        shutil.copytree(Path("original", host, RUN), host)
    found = cli("explain", "a", "b", "a", "--json").json
    assert (len(found["findings"]), found["missing"], found["run"]) == (1, [], RUN)


def test_a_warning_does_not_hide_a_later_hang(cli):
    save_finding(
        Diagnosis("replica-drift", (), "drift"), time.time(), saved(stalled(2, 1), Path()) / RUN, 1
    )
    codes = [finding["code"] for finding in cli("explain", ".", "--json").json["findings"]]
    assert codes == ["rank-stalled", "replica-drift"]


@pytest.mark.parametrize(
    ("lost", "codes"), [(1, ["rank-lost", "rank-stalled"]), (2, ["rank-lost"])]
)
def test_a_rank_lost_in_the_kill_does_not_hide_the_hang(cli, lost, codes):
    ranks = [s._replace(state=DEAD if s.rank == lost else TERMINATED) for s in stalled(3, 2)]
    save_finding(
        Diagnosis("rank-lost", (lost,), "died"), time.time(), saved(ranks, Path()) / RUN, 1
    )
    assert [f["code"] for f in cli("explain", ".", "--json").json["findings"]] == codes


def test_a_trace_cut_anywhere_never_gets_its_rank_blamed(cli):
    path = saved(stalled(3, 2), Path("runs")) / RUN / "trace-0.jsonl"
    whole = path.read_bytes()
    for size in range(0, len(whole), 41):
        path.write_bytes(whole[:size])
        assert cli("explain", "runs", "--json", "--calls").json["culprits"] == [2]


def test_damaged_traces_never_end_in_a_traceback(cli):
    path = saved(mismatched(3, 1, steps=3), Path("runs")) / RUN / "trace-1.jsonl"
    whole, chance = path.read_bytes(), random.Random(0)
    digits = [index for index, byte in enumerate(whole) if chr(byte).isdigit()]
    for _ in range(150):
        at = chance.choice(digits)
        path.write_bytes(whole[:at] + chance.choice([b"", b"-1", b"0", b"77"]) + whole[at + 1 :])
        assert cli("explain", "runs", "--calls").status in (0, 1, 2, 3)
        assert cli("timeline", "runs").status in (0, 2)


def test_calls_of_many_ranks_fit_one_screen(cli):
    saved(mismatched(200, 117), Path("runs"))
    lines = cli("explain", "runs", "--calls").out.splitlines()
    (marked,) = (line for line in lines if line.startswith("> #"))
    assert "#21" in marked and "barrier" in marked and "all_reduce" in marked
    assert len(lines) < 40


def test_users_text_cannot_drive_the_terminal(cli):
    nasty = "\x1b]0;title\x07\x1b[2J\u202e\udc80\u00e9"
    ranks = [rank_of(0, 2, where=site(1, nasty, nasty), note=nasty), *stalled(2, 0)[1:]]
    saved([ranks[0]._replace(taken=ranks[1].taken, idle=60), ranks[1]], Path("runs"))
    done = command(
        "-m", "safe_dist", "explain", "runs", "--calls", env={"PYTHONIOENCODING": "ascii"}
    )
    assert done.returncode == 1 and "\\x1b[2J" in done.stdout and "\x1b" not in done.stdout
    assert "\\x1b" in json.loads(cli("explain", "runs", "--json").out)["text"]


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_only_a_terminal_is_coloured(cli, monkeypatch, no_color, coloured):
    saved(mismatched(3, 1), Path("runs"))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    assert "\x1b" not in cli("explain", "runs").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert ("\x1b[1;31merror[" in cli("explain", "runs").out) == coloured


def test_a_closed_pipe_is_no_traceback(cli):
    reader, writer = os.pipe()
    os.close(reader)
    done = command("-m", "safe_dist", "explain", "deadlock", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")
