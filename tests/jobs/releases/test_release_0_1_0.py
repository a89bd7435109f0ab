"""A user's program for release 0.1.0 (commit da422eb). Every later release must pass it.

It uses only what that release documents, and relies on no wording that may change. A test
changes only with an upgrade step in CHANGELOG.md.
"""

import gzip
import inspect
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import Job, clean_environment, run, run_command, signal_ready
from torch.nn.parallel import DistributedDataParallel

import safe_dist

SAVED = Path(__file__).parents[2] / "formats" / "1"
FINDING_KEYS = {"format", "code", "severity", "culprits", "summary", "text"}


# The names


SIGNATURES = {
    "all_ranks": ["condition", "group"],
    "any_rank": ["condition", "group"],
    "check_model": ["model", "group"],
    "check_same": ["values", "group"],
    "progress": ["note"],
    "rank_zero_first": ["group", "local", "timeout"],
    "section": ["name", "timeout"],
    "Finding": ["code", "severity", "culprits", "summary", "text"],
}
OTHER_NAMES = "DistributedError RankZeroError Settings init install on_rank_zero shutdown"
COLLECTIVES = """
    all_gather all_gather_coalesced all_gather_into_tensor all_gather_object all_gather_single
    all_reduce all_reduce_coalesced all_to_all all_to_all_single barrier broadcast
    broadcast_object_list gather gather_object monitored_barrier recv recv_object_list reduce
    reduce_scatter reduce_scatter_single reduce_scatter_tensor scatter scatter_object_list send
    send_object_list
"""


def test_every_name_is_there_with_its_arguments():
    assert {*SIGNATURES, *OTHER_NAMES.split()} <= set(safe_dist.__all__)
    assert all(callable(getattr(safe_dist, name)) for name in safe_dist.__all__)
    assert isinstance(safe_dist.__version__, str)
    for name, arguments in SIGNATURES.items():
        found = list(inspect.signature(getattr(safe_dist, name)).parameters)
        assert found[: len(arguments)] == arguments


def test_the_package_stands_in_for_torch_distributed():
    assert safe_dist.init_process_group is safe_dist.init
    assert safe_dist.ReduceOp is dist.ReduceOp and safe_dist.get_rank is dist.get_rank
    for name in COLLECTIVES.split():
        if hasattr(dist, name):
            torchs = inspect.signature(getattr(dist, name)).parameters
            assert {*torchs, "timeout"} == {*inspect.signature(getattr(safe_dist, name)).parameters}


def test_the_classes():
    finding = safe_dist.Finding("deadlock", "error", [1], "a headline", "a report")
    error = safe_dist.DistributedError(finding)
    assert isinstance(error, dist.DistError) and "a headline" in str(error)
    assert pickle.loads(pickle.dumps(error)).finding == finding
    assert issubclass(safe_dist.RankZeroError, RuntimeError)


def test_the_guards_and_shutdown():
    def body(rank):
        lines = []
        handler = logging.Handler(logging.INFO)
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("safe_dist").addHandler(handler)
        safe_dist.init(backend="gloo", init_method="env://", rank=rank, world_size=2, timeout="1m")
        assert any("timeout 1m" in line for line in lines) == (rank == 0)
        group = dist.new_group([0, 1])

        assert safe_dist.on_rank_zero(lambda x: x + rank)(7) == 7
        assert safe_dist.on_rank_zero(dist.get_rank, group=group, timeout=60)() == 0
        assert safe_dist.on_rank_zero(group=group, timeout="1m")(dist.get_rank)() == 0
        with pytest.raises(safe_dist.RankZeroError if rank else ValueError, match="seven"):
            safe_dist.on_rank_zero(int)("seven")
        for local in (False, True):
            with safe_dist.rank_zero_first(group=group, local=local, timeout="1m"):
                assert Path(f"cache-{local}").exists() == (rank == 1)
                Path(f"cache-{local}").touch()
        with safe_dist.section(name="work", timeout=timedelta(minutes=1)):
            safe_dist.progress()
            safe_dist.progress(note="half way")
        assert safe_dist.any_rank(condition=rank, group=group) is True
        assert safe_dist.all_ranks(condition=rank, group=group) is False
        safe_dist.check_same(values={"weights": torch.ones(20)}, group=group)
        safe_dist.check_model(model=torch.nn.Linear(2, 2), group=group)

        total = torch.ones(1)
        safe_dist.all_reduce(total, timeout="1m")
        safe_dist.shutdown()
        safe_dist.shutdown()
        dist.all_reduce(total)
        return total.item()

    assert run(body, start=None).healthy().results == [4, 4]


def test_the_adapters_names():
    def body(rank):
        from mmengine.registry import HOOKS, RUNNERS

        import safe_dist_accelerate
        from safe_dist_mmengine import SafeDistFlexibleRunner, SafeDistHook, SafeDistRunner

        assert RUNNERS.get("SafeDistRunner") is SafeDistRunner
        assert RUNNERS.get("SafeDistFlexibleRunner") is SafeDistFlexibleRunner
        assert isinstance(HOOKS.build({"type": "SafeDistHook", "grace": 1}), SafeDistHook)
        safe_dist_accelerate.install(timeout="7m")
        dist.init_process_group("gloo")

    pytest.importorskip("accelerate")
    pytest.importorskip("mmengine")
    assert "timeout 7m" in run(body, 1, start=None).healthy().output


# The settings and variables


DEFAULTS = {
    "timeout": None,
    "section_timeout": timedelta(hours=2),
    "max_wait": timedelta(hours=24),
    "warn_after": timedelta(seconds=30),
    "on_error": "stop",
    "grace": timedelta(seconds=10),
    "strict": False,
    "check_finite": False,
    "keep_trace": False,
    "report_dir": "safe_dist_reports",
}
CHOSEN = {
    "timeout": "7m",
    "section_timeout": "3h",
    "max_wait": "9h",
    "warn_after": "1m",
    "on_error": "raise",
    "grace": "0",
    "strict": "on",
    "check_finite": "yes",
    "keep_trace": "1",
    "report_dir": "kept",
}
YES = ["1", "true", "yes", "y", "on"]
NO = ["0", "false", "no", "n", "off"]


def test_the_defaults_and_the_spellings():
    assert {name: getattr(safe_dist.Settings(), name) for name in DEFAULTS} == DEFAULTS
    assert safe_dist.Settings(**dict.fromkeys(DEFAULTS)) == safe_dist.Settings()
    for name, value in CHOSEN.items():
        assert getattr(safe_dist.Settings(**{name: value}), name) != DEFAULTS[name]
    for duration in (timedelta(minutes=90), 5400, 5400.0, "5400s", "90 min", "1h30m", "1:30:00"):
        assert safe_dist.Settings(timeout=duration).timeout == timedelta(minutes=90)
    for word in YES + NO:
        assert safe_dist.Settings(strict=word).strict is (word in YES)
    for wrong in ({"timout": 1}, {"timeout": "soon"}, {"on_error": "rase"}):
        with pytest.raises(ValueError):
            safe_dist.Settings(**wrong)


@pytest.mark.parametrize("way", ["init", "install", "late install", "variables"])
def test_each_way_to_give_every_setting(way):
    def body(rank, way):
        if way == "install":
            safe_dist.install(**CHOSEN)
        if way in ("install", "late install"):
            dist.init_process_group("gloo")
        else:
            safe_dist.init("gloo", **(CHOSEN if way == "init" else {}))
        if way == "late install":
            safe_dist.install(**CHOSEN)
        dist.barrier()

    variables = {f"SAFE_DIST_{name.upper()}": value for name, value in CHOSEN.items()}
    outcome = run(body, args=[way], start=None, env=variables if way == "variables" else {})
    assert outcome.healthy().output.count("safe-dist:") == 1 and "timeout 7m" in outcome.output
    assert len(list(outcome.folder.glob("kept/*/trace-[01].jsonl"))) == 2


def test_each_variable_is_read(monkeypatch):
    for name in DEFAULTS.keys() - {"report_dir"}:
        variable = f"SAFE_DIST_{name.upper()}"
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=variable):
            patch.setenv(variable, "nonsense")
            safe_dist.init("gloo")


def test_the_switch_turns_it_off():
    def body(rank):
        for word in NO:
            os.environ["SAFE_DIST"] = word
            safe_dist.init("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout="7m")
            dist.destroy_process_group()

    assert "safe-dist" not in run(body, 1, start=None).healthy().output


@pytest.mark.patient
def test_the_switch_turns_it_on_with_no_edit():
    script = "import torch.distributed as d; "
    script += "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)"
    variables = {"SAFE_DIST": "1", "SAFE_DIST_TIMEOUT": "7m"}
    outcome = run_command([sys.executable, "-c", script], env=variables)
    assert "timeout 7m" in outcome.healthy().output


@pytest.mark.parametrize(("on_error", "survives"), [("stop", False), ("raise", True)])
def test_a_script_that_swallows_the_error(on_error, survives):
    def body(rank, seconds):
        with pytest.raises(safe_dist.DistributedError) as caught:
            dist.recv(torch.empty(1), 1 - rank)
        for _ in range(int(seconds * 10)):
            time.sleep(0.1)
            with pytest.raises(safe_dist.DistributedError):
                dist.barrier()
        return {key: getattr(caught.value.finding, key) for key in ("code", "severity")}

    outcome = run(body, args=[1.5 if survives else 600], on_error=on_error, grace=0.5)
    assert [status == 0 for status in outcome.statuses] == [survives] * 2, outcome.output
    assert outcome.results == [{"code": "deadlock", "severity": "error"}] * 2 * survives


def until_reported():
    """The release can miss a fault in a job that ends at once."""
    while not list(Path().glob("safe_dist_reports/*/finding-1.json")):
        time.sleep(0.05)
    dist.barrier()


def test_warn_lets_a_faulty_job_finish():
    def body(rank):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
        until_reported()

    outcome = run(body, on_error="warn")
    assert outcome.statuses == [0, 0], outcome.output
    outcome.finding("collective-mismatch")


# The finding codes


def collective_mismatch(rank):
    dist.all_reduce(torch.ones(1, dtype=torch.int32 if rank else torch.float32))
    until_reported()


def group_mismatch(rank):
    if rank == 0:
        dist.new_group([0, 1])
    dist.barrier()


def deadlock(rank):
    dist.recv(torch.empty(1), 1 - rank)


def rank_exited(rank):
    sys.exit(0) if rank else dist.barrier()


def rank_crashed(rank):
    int("seven") if rank else dist.barrier()


def rank_lost(rank):
    dist.barrier()
    signal.raise_signal(signal.SIGKILL) if rank else dist.barrier()


def rank_stalled(rank):
    time.sleep(600) if rank else dist.barrier()


def transport_stalled(rank):
    time.sleep(0.5 * (1 - rank))
    for _ in range(2):  # Occupies both of gloo's threads on rank 1.
        future = dist.barrier(async_op=True).get_future()
        if rank:
            future.then(lambda _: threading.Event().wait())
    time.sleep(1)
    dist.all_reduce(torch.ones(2))


def wait_limit(rank):
    while rank:
        time.sleep(0.05)
        safe_dist.progress()
    safe_dist.all_reduce(torch.ones(1), timeout="1s")


def rendezvous_incomplete(rank):
    safe_dist.init("gloo", rank=rank, world_size=3, timeout=2)


def launch_mismatch(rank):
    safe_dist.init("gloo", rank=rank, world_size=2 + rank)


def gpu_conflict(rank):
    safe_dist.init("nccl")


def model_mismatch(rank):
    DistributedDataParallel(torch.nn.Linear(2, 2 + rank))


def value_mismatch(rank):
    safe_dist.check_same({"rank": rank})


def guard_violation(rank):
    safe_dist.on_rank_zero(dist.barrier)()


def call_site_mismatch(rank):
    if rank:
        dist.all_reduce(torch.ones(1))
    dist.all_reduce(torch.zeros(1))
    if not rank:
        dist.all_reduce(torch.ones(1))
    until_reported()


def replica_drift(rank):
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for _ in range(250):
        optimizer.zero_grad()
        model.module(torch.full([2], rank + 1.0)).sum().backward()
        optimizer.step()
    until_reported()


def non_finite(rank):
    for _ in range(20):
        dist.all_reduce(torch.tensor([float("nan") if rank else 1.0]))
    until_reported()


ERRORS = {
    collective_mismatch: {},
    group_mismatch: {},
    deadlock: {},
    rank_exited: {},
    rank_crashed: {},
    rank_lost: {},
    rank_stalled: {"timeout": 2},
    transport_stalled: {"timeout": 2},
    wait_limit: {},
    rendezvous_incomplete: {"start": None},
    launch_mismatch: {"start": None},
    gpu_conflict: {"start": None, "env": {"CUDA_VISIBLE_DEVICES": ""}},
    model_mismatch: {},
    value_mismatch: {},
    guard_violation: {},
}
WARNINGS = {call_site_mismatch: {}, replica_drift: {}, non_finite: {"check_finite": True}}


@pytest.mark.parametrize("fault", [*ERRORS, *WARNINGS])
def test_each_fault_keeps_its_code(fault, tmp_path):
    code = fault.__name__.replace("_", "-")
    severity = "error" if fault in ERRORS else "warning"
    outcome = run(fault, grace=0.5, **(ERRORS | WARNINGS)[fault])
    finding = outcome.finding(code)
    assert finding.keys() >= FINDING_KEYS and finding["format"] == 1
    assert finding["text"].startswith(f"safe-dist: {severity}[{code}]: ")
    assert any(outcome.statuses) == (severity == "error")
    page = answer("explain", code, "--json", cwd=tmp_path, status=0)
    assert (page["code"], page["severity"]) == (code, severity) and page["summary"]


def crash(error):
    lines = ["Traceback (most recent call last):", '  File "/job/train.py", line 4, in step', error]
    return "".join(f"[rank1]: {line}\n" for line in lines)


def ended(status):
    return f"ERROR:torch.distributed.elastic:failed (exitcode: {status}) local_rank: 1 (pid: 77)\n"


NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, "
LOGS = {
    "address-in-use": crash(
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local "
        "network address. port: 29500, useIpv6: 0, code: -98, name: EADDRINUSE"
    ),
    "already-diagnosed": "safe-dist: error[deadlock]: ranks 0-1 wait for each other\n",
    "collective-mismatch": crash("  what():  op.preamble.length <= op.nbytes. 8 vs 4"),
    "connection-lost": crash(
        "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:9"
    ),
    "ddp-gradients": crash(
        "RuntimeError: Expected to have finished reduction in the prior iteration before"
    ),
    "gpu-conflict": crash("RuntimeError: CUDA error: invalid device ordinal"),
    "gpu-out-of-memory": crash("torch.OutOfMemoryError: CUDA out of memory. Tried"),
    "host-out-of-memory": ended(-9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=5.0.",
    "model-mismatch": crash(
        "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 9 params, while "
        "rank 0 has inconsistent 8 params."
    ),
    "nccl-error": crash(NCCL + "unhandled system error"),
    "none": "epoch 1, loss 0.3\n",
    "out-of-step": "".join(
        f"[rank{rank}]:[E314 09:10:00.1 ProcessGroupNCCL.cpp:629] [Rank {rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={70 + rank}, OpType=ALLREDUCE, NumelIn=8, "
        "NumelOut=8, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
        for rank in (0, 1)
    ),
    "rank-crashed": crash("KeyError: 'label'"),
    "rank-exited": ended(3),
    "rank-killed": ended(-9),
    "rank-stalled": crash(
        "RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 5000 ms"
    ),
    "rendezvous-incomplete": crash(
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. "
        "3/4 clients joined."
    ),
    "stopped-from-outside": crash("KeyboardInterrupt"),
    "timeout": crash("RuntimeError: Operation timed out!"),
}


@pytest.mark.parametrize("code", LOGS)
def test_each_log_keeps_its_code(code, tmp_path):
    found = code != "none"
    reading = answer("explain", "-", "--json", cwd=tmp_path, status=found, input=LOGS[code])
    assert (reading["code"], reading["found"]) == (code, found)
    assert reading.keys() >= {"summary", "culprits", "victims"}


# The command


def environment(folder):
    return clean_environment() | {"TMPDIR": str(folder)}


def command(*arguments, cwd, status, **options):
    """Runs it where it can see no other job, checks its exit status and returns its output."""
    options = {"stdout": subprocess.PIPE, "env": environment(cwd)} | options
    line = [sys.executable, "-m", "safe_dist", *map(str, arguments)]
    done = subprocess.run(line, cwd=cwd, stderr=subprocess.PIPE, text=True, timeout=60, **options)
    assert done.returncode == status, (done.stdout, done.stderr)
    return done.stdout


def answer(*arguments, **options):
    parsed = json.loads(command(*arguments, **options))
    assert parsed["format"] == 1 and parsed["text"]
    return parsed


def test_the_program_and_its_general_flags(tmp_path):
    program = Path(sys.executable).with_name("safe-dist")
    assert safe_dist.__version__ in run_command([program, "--version"]).healthy().output
    for flag in ("-h", "--help"):
        assert "timeline" in command(flag, cwd=tmp_path, status=0)
    assert answer("--json", "explain", "deadlock", cwd=tmp_path, status=0)["code"] == "deadlock"


def test_explain_opens_what_the_release_saved(tmp_path):
    explained = answer("explain", SAVED, "--run", "08a927", "--json", cwd=tmp_path, status=1)
    assert explained.keys() >= {"found", "code", "summary", "culprits", "findings", "missing"}
    assert explained["run"] == "20261225-140252-08a927"
    assert explained["findings"][0].keys() >= FINDING_KEYS - {"format"}
    plain = command("explain", SAVED, cwd=tmp_path, status=1)
    assert len(command("explain", SAVED, "--calls", cwd=tmp_path, status=1)) > len(plain)
    variables = environment(tmp_path) | {"SAFE_DIST_REPORT_DIR": str(SAVED)}
    assert command("explain", cwd=tmp_path, status=1, env=variables) == plain


def test_explain_finds_the_releases_journals_in_the_temporary_folder(tmp_path):
    for path in SAVED.glob("*.journal.gz"):
        (tmp_path / path.stem).touch(0o600)
        (tmp_path / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    assert answer("explain", "--json", cwd=tmp_path, status=1)["code"] == "collective-mismatch"


def test_explain_cannot_tell_from_the_waiting_rank_alone(tmp_path):
    outcome = run(rank_stalled, timeout=6, grace=0.5)
    (trace,) = outcome.folder.glob("safe_dist_reports/*/trace-0.jsonl")
    (tmp_path / trace.name).write_bytes(trace.read_bytes())
    explained = answer("explain", tmp_path, "--json", cwd=tmp_path, status=3)
    assert (explained["code"], explained["missing"]) == ("unknown", [1])


def test_explain_reads_several_logs(tmp_path):
    (tmp_path / "node0.log").write_text(LOGS["connection-lost"].replace("rank1", "rank0"))
    (tmp_path / "node1.log.gz").write_bytes(gzip.compress(LOGS["rank-crashed"].encode("utf-16")))
    reading = answer("explain", "node0.log", "node1.log.gz", "--json", cwd=tmp_path, status=1)
    assert (reading["culprits"], reading["victims"]) == ([1], [0])


def test_timeline(tmp_path):
    command("timeline", SAVED, cwd=tmp_path, status=0)
    command("timeline", SAVED, "--run", "08a927", "--output", "other.html", cwd=tmp_path, status=0)
    page = command("timeline", SAVED, "-o", "-", cwd=tmp_path, status=0)
    for name in ("safe_dist_timeline.html", "other.html"):
        assert (tmp_path / name).read_text().strip() == page.strip() != ""
    assert json.loads(command("timeline", SAVED, "--json", cwd=tmp_path, status=0))["traceEvents"]


def test_status(tmp_path):
    def body(rank):
        dist.barrier()
        signal_ready()
        time.sleep(600)

    with Job(body) as job:
        job.ready()
        (seen,) = answer("status", job.folder / "tmp", "--json", cwd=tmp_path, status=0)["runs"]
    assert seen.keys() >= {"run", "most_awaited"} and seen["world"] == 2
    keys = {"state", "where", "waited", "waiting_for", "idle", "steps", "batches", "calls", "note"}
    assert all(rank.keys() >= keys for rank in seen["ranks"])
    assert [(rank["rank"], rank["pid"]) for rank in seen["ranks"]] == list(enumerate(job.pids))


def test_the_statuses_for_bad_input_no_job_and_a_closed_output(tmp_path):
    command("explain", "--no-such-flag", cwd=tmp_path, status=2)
    command("explain", "absent.log", cwd=tmp_path, status=2)
    command("status", cwd=tmp_path, status=3)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        command("timeline", SAVED, "-o", "-", cwd=tmp_path, status=141, stdout=closed)


def test_the_status_after_an_interrupt():
    line = [sys.executable, "-m", "safe_dist", "explain", "-"]
    with subprocess.Popen(
        line,
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `&` ignores it.
    ) as reading:
        # This is more than a pipe holds, so the command has begun to read when it returns.
        reading.stdin.write(b"epoch 1\n" * 100_000)
        reading.stdin.flush()
        reading.send_signal(signal.SIGINT)
        reading.stdin.close()
        assert reading.wait(60) == 130
