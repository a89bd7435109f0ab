"""`status --prometheus` and `status --watch`, beside real jobs."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from cli_exports import parsed
from jobs import Job, signal_ready

HOME = "\x1b[H"


def rank_one_stays_away(rank, mismatch):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for _ in range(3):
        dist.all_reduce(torch.ones(4))
        optimizer.step()
    signal_ready()
    if rank == 1 and mismatch:
        dist.all_reduce(torch.ones(4))
    elif rank == 1:
        time.sleep(100)
    dist.barrier()


@contextmanager
def watching(*arguments, **streams):
    line = [sys.executable, "-m", "safe_dist", "status", "--watch", *map(str, arguments)]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "", "LINES": ""}
    with subprocess.Popen(
        line,
        stderr=subprocess.PIPE,
        env=environment,
        # A test runner in the background hands down SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **streams,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, is_enough):
    text = ""
    deadline = time.monotonic() + 60
    while not is_enough(text):
        assert select.select([descriptor], [], [], max(0, deadline - time.monotonic()))[0], text
        more = os.read(descriptor, 1 << 16)
        assert more, text
        text += more.decode()
    return text


def test_two_jobs_on_one_machine_and_the_finding_that_outlives_one(cli, tmp_path):
    def scrape():
        answer = cli("status", "--prometheus")
        assert answer.status == 0
        return parsed(answer.out)

    def waits():
        return sum(seconds > 1 for seconds in scrape().get("rank_waiting_seconds", {}).values())

    assert scrape() == {"runs": {(): 0}}
    shared = {"env": {"TMPDIR": str(tmp_path / "tmp")}}
    with Job(rank_one_stays_away, 2, args=(False,), **shared) as stuck:
        with Job(rank_one_stays_away, 2, args=(True,), on_error="warn", **shared) as wrong:
            stuck.ready()
            wrong.until(lambda: "findings" in scrape() and waits() == 3)
            wrong.until(lambda: min(scrape()["rank_idle_seconds"].values()) > 0.5)
            found = scrape()
            assert "error[collective-mismatch]" in cli("status").out
            wrong.signal_all(signal.SIGSTOP)
            wrong.signal_all(signal.SIGKILL)
            wrong.finish()
        later = scrape()
    (((failed, code, severity), count),) = found["findings"].items()
    assert (code, severity, count) == ("collective-mismatch", "error", 1)
    assert (found["runs"], later["runs"], later["findings"]) == (
        {(): 2},
        {(): 1},
        found["findings"],
    )
    assert list(found["rank_steps_total"].values()) == [3] * 4

    def of_the_stuck_job(name):
        return {key[2:]: value for key, value in found[name].items() if key[0] != failed and value}

    assert of_the_stuck_job("rank_calls_total") == {("0",): 4, ("1",): 3}
    assert of_the_stuck_job("rank_state") == {("0", "waiting"): 1, ("1", "running"): 1}
    assert of_the_stuck_job("rank_waiting_seconds").keys() == {("0",)}
    assert of_the_stuck_job("rank_idle_seconds")["1",] > 0.5
    for marker in (tmp_path / "tmp").rglob("*.printed"):
        os.utime(marker, (0, time.time() - 4000))
    assert "findings" not in scrape()


def test_watch_redraws_within_the_window_and_ends_on_ctrl_c():
    termios = pytest.importorskip("termios")
    import fcntl
    import struct

    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 11, 50, 0, 0))
    with (
        open(ours, "rb", 0),
        open(theirs, "wb", 0),
        Job(rank_one_stays_away, 3, args=(False,)) as job,
        watching(job.folder / "tmp", stdout=theirs) as process,
    ):
        text = read_until(ours, lambda text: text.count("holding up") >= 2 and text[-1] == "J")
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=30)[1], process.returncode) == (b"", 130)
    *_, before, last = text.split(HOME)
    assert before != last and "most awaited:\x1b[0m rank 1" in last and "more lines" in last
    lines = last.split("\x1b[K\r\n")
    assert len(lines) == 11 and max(len(line) for line in lines if "\x1b" not in line) == 49


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_piped_watch_prints_plain_reports_until_the_reader_leaves(tmp_path, flags):
    with watching(tmp_path, *flags, stdout=subprocess.PIPE) as process:
        text = read_until(process.stdout.fileno(), lambda text: text.count("no watched job") == 2)
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (141, b"")
    assert "\x1b" not in text
    if flags:
        assert json.loads(text.splitlines()[0])["runs"] == []
