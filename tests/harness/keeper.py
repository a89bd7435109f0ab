"""The processes behind a test job: servers that hold imports, and one keeper for each job.

Importing torch takes seconds, so a server does it once and forks. A keeper is the parent of its
job's processes, adopts their orphans, and alone signals and reaps them. It has one thread, so it
knows whether a number is still its child's: a reaped number may belong to anybody.
Each of them ends when its connection closes, and so none outlives even a killed test run.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from pathlib import Path

LONGEST_MESSAGE = 1 << 17
PR_SET_CHILD_SUBREAPER = 36


def serve(connection):
    """Forks a further server, or a keeper, for each connection that it is handed.

    It returns only in a process of a job, with the request that started that process.
    """
    while True:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks.
        message, descriptors, _, _ = socket.recv_fds(connection, LONGEST_MESSAGE, 1)
        if not message:
            os._exit(0)
        handed = socket.socket(fileno=descriptors[0])
        if os.fork():
            handed.close()
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        connection.close()
        connection = handed
        module = json.loads(message)["import"]
        if module is None:
            return Keeper(connection).run()
        importlib.import_module(module)
        gc.freeze()  # A collection in a fork would copy every page that holds an object.


class Keeper:
    def __init__(self, connection):
        self.connection = connection
        self.statuses = []
        self.unreaped = {}
        """The pid of each process that has no status yet, by its index in `statuses`."""

    def run(self):
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        try:
            while request := self.next_request():
                if request["do"] == "start":
                    answer = self.fork()
                    if answer == 0:
                        self.connection.close()
                        return request
                elif request["do"] == "signal":
                    answer = self.signal(request["index"], request["number"])
                elif request["do"] == "signal monitor":
                    answer = request["pid"] in own_children()
                    answer and os.kill(request["pid"], request["number"])
                elif request["do"] == "monitors":
                    answer = list(filter(is_a_monitor, own_children()))
                else:
                    answer = self.statuses
                self.connection.send(json.dumps(answer).encode())
        except ConnectionError:
            pass  # The test run was killed.
        self.end_all()
        os._exit(0)

    def next_request(self):
        while True:
            readable, _, _ = select.select([self.connection], [], [], 0.02)
            self.reap()
            if readable:
                return json.loads(self.connection.recv(LONGEST_MESSAGE) or "null")

    def fork(self):
        pid = os.fork()
        self.unreaped[len(self.statuses)] = pid
        self.statuses.append(None)
        return pid

    def signal(self, index, number):
        if index not in self.unreaped:
            return False
        os.kill(self.unreaped[index], number)
        return True

    def reap(self):
        """Collects every child that has ended, and returns whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            for index, own in list(self.unreaped.items()):
                if own == pid:
                    del self.unreaped[index]
                    self.statuses[index] = os.waitstatus_to_exitcode(status)

    def end_all(self):
        """Kills a generation at a time, since the children of the killed become the keeper's."""
        while self.reap():
            pids = list(own_children())
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            for pid in pids:
                os.waitpid(pid, 0)


def own_children():
    for process in Path("/proc").glob("[0-9]*"):
        try:
            _state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            continue  # It ended meanwhile.
        if int(parent) == os.getpid():
            yield int(process.name)


def is_a_monitor(pid):
    with contextlib.suppress(OSError):
        return b"safe_dist._monitor" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return False


def enter(request):
    """Gives a fork the session, network, streams, folder and variables of a process of its own."""
    os.setsid()
    log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(nothing)
    os.close(log)
    if request["namespace"]:
        with open(f"/run/netns/{request['namespace']}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(request["folder"])
    os.environ.update(request["env"])
    tempfile.tempdir = None


def skip_library_teardown():
    """Ends the exit once it reaches the destructors of the libraries that the server loaded.

    Unregistering torch's operators is half of a short job's time. Python's own finalization comes
    first, and so does every C destructor that is registered after this call.
    """
    libc = ctypes.CDLL(None)
    assert libc.on_exit(libc._exit, None) == 0


def run_command(command, warm):
    """With `warm`, a `python -m module ...` runs in this fork, with what is already imported."""
    if not warm:
        # Python ignores these, and exec would keep that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvp(command[0], command)
    _python, option, module, *arguments = command
    assert option == "-m"
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
