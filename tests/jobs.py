"""Runs a function as a real job on loopback, and collects what its user would see."""

import atexit
import compileall
import contextlib
import functools
import inspect
import json
import marshal
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import safe_dist

RANK_MAIN = str(Path(__file__).with_name("rank_main.py"))
BASE_ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}


def free_port():
    """Below the ports that the kernel hands out, and apart from the other lane's."""
    first = 20000 + 5000 * (os.environ.get("PYTEST_XDIST_WORKER") == "gw1")
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", first + secrets.randbelow(5000)))
            return probe.getsockname()[1]


def clean_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith("SAFE_DIST")} | BASE_ENV


@dataclass
class Outcome:
    folder: Path
    statuses: list
    output: str

    @property
    def findings(self):
        paths = sorted(self.folder.rglob("finding*.json"))
        return [json.loads(path.read_text()) for path in paths]

    @property
    def results(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("result-*"))]

    def healthy(self):
        """Status 0, no finding, no noise and no file of safe_dist's."""
        assert set(self.statuses) == {0}, self.output
        for noise in (
            "Traceback",
            "frame #",
            "safe-dist: error",
            "safe-dist: warning",
            "stopped wat",
        ):
            assert noise not in self.output, self.output
        assert not list(self.folder.rglob("*safe_dist*")), self.output
        return self

    def finding(self, code, culprits=None, *words):
        """The job's one finding, printed once, and the end that goes with its severity."""
        assert [f["code"] for f in self.findings] == [code], self.output
        (finding,) = self.findings
        assert self.output.count(finding["text"]) == 1, self.output
        if culprits is not None:
            assert finding["culprits"] == culprits, finding["text"]
        for word in words:
            assert word in " ".join(finding["text"].split()), finding["text"]
        return finding

    def stopped(self, code, culprits=None, *words):
        assert all(self.statuses), (self.statuses, self.output)
        return self.finding(code, culprits, *words)


def marked_lines(body):
    """`file:line` for each line of the function that ends in `# HERE`."""
    lines, first = inspect.getsourcelines(body)
    name = Path(inspect.getfile(body)).name
    return [f"{name}:{first + i}" for i, line in enumerate(lines) if line.endswith("# HERE\n")]


@functools.cache
def _fork_server():
    # Under PYTHONDONTWRITEBYTECODE every rank of every job would compile the package anew.
    compileall.compile_dir(Path(safe_dist.__file__).parent, quiet=2)
    server = subprocess.Popen(
        [sys.executable, RANK_MAIN, "--serve"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=clean_environment(),
    )
    atexit.register(lambda: (server.kill(), server.wait()))
    return server


def _kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def scratch_folder():
    holder = tempfile.TemporaryDirectory(prefix="job-")
    atexit.register(holder.cleanup)
    folder = Path(holder.name)
    (folder / "tmp").mkdir()
    return folder


def prepare(body, ranks, args, start, settings):
    assert not body.__closure__, "pass values through args="
    folder = scratch_folder()
    (folder / "body").write_bytes(marshal.dumps(body.__code__))
    file = Path(inspect.getfile(body))
    spec = {"module": file.stem, "path": str(file.parent), "ranks": ranks, "args": args}
    (folder / "job.json").write_text(json.dumps({**spec, "start": start, "settings": settings}))
    return folder


class Job:
    """Bare processes, of which rank 0 hosts the store. Use it in a `with` block.

    `body(rank, *args)` runs after `safe_dist.init("gloo", **settings)`; with `start="stock"` after
    torch's own init, and with `start=None` after neither.
    `hosts` names each rank's network namespace.
    """

    def __init__(self, body, ranks=2, *, args=(), start="safe", env=None, hosts=None, **settings):
        self.folder = prepare(body, ranks, args, start, settings)
        self.logs = [self.folder / f"log-{rank}" for rank in range(ranks)]
        self.pids = []
        port, server = str(free_port()), _fork_server()
        for rank, log in enumerate(self.logs):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            own |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TMPDIR": f"{self.folder}/tmp"}
            own |= env(rank) if callable(env) else env or {}
            request = {"env": own, "log": str(log), "folder": str(self.folder)}
            print(json.dumps(request | {"namespace": hosts and hosts[rank]}), file=server.stdin)
            server.stdin.flush()
            self.pids.append(int(server.stdout.readline()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _kill(self.pids)

    @property
    def output(self):
        return "".join(log.read_text(errors="replace") for log in self.logs if log.exists())

    @property
    def statuses(self):
        paths = [Path(f"{log}.status") for log in self.logs]
        texts = [path.read_text() if path.exists() else "" for path in paths]
        return [int(text) if text else None for text in texts]

    def until(self, condition, limit=40):
        deadline = time.monotonic() + limit
        while not condition():
            assert time.monotonic() < deadline, f"still waiting: {self.statuses}\n{self.output}"
            time.sleep(0.02)

    def ready(self):
        """Waits until every rank has called `signal_ready`."""
        self.until(lambda: len(list(self.folder.glob("ready-*"))) >= len(self.pids))

    def finish(self, limit=40):
        self.until(lambda: None not in self.statuses, limit)
        return Outcome(self.folder, self.statuses, self.output)


def signal_ready():
    Path(f"ready-{os.getpid()}").touch()


def run(body, ranks=2, *, limit=40, **options):
    with Job(body, ranks, **options) as job:
        return job.finish(limit)


def run_command(command, *, env=None, folder=None, limit=120):
    """For a launcher. Whatever it started is ended too."""
    folder = folder or scratch_folder()
    (folder / "tmp").mkdir(exist_ok=True)
    environment = clean_environment() | {"TMPDIR": str(folder / "tmp")} | (env or {})
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log
        )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _kill_tree(process)
        log.seek(0)
        output = log.read()
    assert status is not None, f"the job did not end:\n{output}"
    return Outcome(folder, [status], output)


def _kill_tree(process):
    """torchrun gives each rank a session of its own."""
    pids = [process.pid] if process.poll() is None else []
    for pid in pids:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                pids += map(int, children.read_text().split())
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()


def torchrun(ranks, *options):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, *address, *options]


def run_torchrun(body, ranks=2, *, args=(), start="safe", env=None, options=(), **settings):
    folder = prepare(body, ranks, args, start, settings)
    return run_command([*torchrun(ranks, *options), RANK_MAIN, folder], env=env, folder=folder)
