"""`init`, `install` and `shutdown`: puts the patches in, and a session around each group's life."""

import contextlib
import inspect
import logging
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from safe_dist import _log, _settings
from safe_dist._compat import c10d
from safe_dist._model.durations import spell
from safe_dist._model.snapshot import CRASHED, DESTROYED
from safe_dist._report import publisher
from safe_dist._runtime.exits import exits, leaving_here
from safe_dist._runtime.session import Session
from safe_dist._runtime.startup import Startup
from safe_dist._settings import Settings
from safe_dist._stop.process_exit import process_exit
from safe_dist._trace import patches
from safe_dist._trace.patching import Function, divert, replace
from safe_dist._trace.snapshots import Leaving


class _Installation:
    def __init__(self) -> None:
        self.standing: dict[str, object] = {}
        """The keywords of `install`, which hold for every group to come."""
        self.for_this_group: dict[str, object] = {}
        self.undo = contextlib.ExitStack()
        self.tracing = False
        self.problem: str | None = None

    @property
    def keywords(self) -> dict[str, object]:
        return {**self.standing, **self.for_this_group}

    @property
    def settings(self) -> Settings:
        return _settings.resolve(self.keywords, os.environ)

    def start_tracing(self) -> bool:
        """Only now: a process that never makes a group is left as it is."""
        if not self.tracing and not self.problem:
            try:
                if not (problem := c10d.unsupported()):
                    self.undo.callback(patches.apply())
                    self.undo.callback(replace((sys, "exit"), exits.wrap_exit))
            except Exception as error:
                problem = f"torch {c10d.TORCH_VERSION} cannot be patched ({error!r})"
            self.tracing, self.problem = not problem, problem
        if self.tracing:
            exits.listen()
        return self.tracing


_installed: _Installation | None = None


def _install() -> _Installation:
    global _installed
    if _installed is None:
        installation = _Installation()
        installation.undo.callback(divert(c10d.module.init_process_group, _on_init))
        installation.undo.callback(divert(c10d.module.destroy_process_group, _on_destroy))
        _installed = installation
    return _installed


def _given(keywords: dict[str, object]) -> dict[str, object]:
    """Raises for a wrong key, value or variable, before anything is changed."""
    _settings.resolve(keywords, os.environ)
    return {name: value for name, value in keywords.items() if value is not None}


def _announce(installation: _Installation, passed: timedelta | None, late: bool) -> None:
    if dist.get_rank() != 0:
        return
    settings, backend = installation.settings, str(dist.get_backend())
    if settings.timeout:
        by_keyword = "timeout" in installation.keywords
        source = "the timeout setting" if by_keyword else "SAFE_DIST_TIMEOUT"
    else:
        source = "passed to init_process_group" if passed else "torch's default"
    limit = spell((settings.timeout or passed or c10d.default_timeout(backend)).total_seconds())
    if backend == "undefined":
        backend = ",".join(sorted(set(c10d.device_backends(backend).values())))
    job = f"world size {dist.get_world_size()}, backend {backend}, timeout {limit} ({source})"
    if installation.problem:
        _log.say(f"{installation.problem}; only timeouts and guards are in force: {job}")
    elif Session.current:
        _log.say(f"{'attached to' if late else 'watching'} this job: {job}", logging.INFO)
    for warning in _settings.unknown_variables(os.environ):
        _log.say(warning)
    if problem := publisher.unwritable(settings.report_dir):
        _log.say(f"report_dir cannot be used ({problem}); findings will go to the temporary folder")


def _on_init(original: Function, *args: Any, **kwargs: Any) -> Any:
    installation = _installed
    if installation is None or dist.is_initialized() or _settings.switched_off():
        return original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    settings, passed = installation.settings, call.arguments.get("timeout")
    if settings.timeout:
        call.arguments["timeout"] = settings.timeout
    process_exit.cancel()
    if session := Session.current:
        session.leave(Leaving())  # Its group was ended by a route that is not patched.

    def call_torch() -> None:
        original(*call.args, **call.kwargs)

    storeless = str(call.arguments.get("backend")).lower() in ("mpi", "fake")
    if not installation.start_tracing():
        call_torch()
    elif storeless or not isinstance(passed or timedelta(), timedelta):
        call_torch()
        Startup(settings).attach()
    else:
        Startup(settings).initialise(call_torch, call.arguments)
    _announce(installation, passed, late=False)
    return None


def _on_destroy(original: Function, group: Any = None) -> None:
    session = Session.current
    if session is None or not dist.is_initialized():
        original(group)
    elif group is None or group is dist.group.WORLD:
        how = leaving_here(DESTROYED)
        session.leave(how, by_destroy=True)
        with process_exit.within(session.limit_for_queued_calls):
            original(group)
        if session.error and not session.interrupter.delivered and how.state != CRASHED:
            session.raise_error()
    else:
        if c10d.is_registered(group):
            session.forget_group(group, leaving_here(DESTROYED).site)
        original(group)


def init(*args: Any, **kwargs: Any) -> None:
    """`torch.distributed.init_process_group`, watched.

    Takes its arguments, and the settings as keywords. `timeout` is the longest wait without
    progress: a `timedelta`, seconds, or text such as "10m".
    """
    signature = inspect.signature(dist.init_process_group)
    known = (*signature.parameters, *_settings.NAMES)
    for name in kwargs:
        if name not in known:
            hint = _settings.nearest(name, (k for k in dict.fromkeys(known) if k[0] != "_"))
            raise ValueError(f"safe-dist: init has no argument or setting {name!r}; {hint}")
    keywords = {n: kwargs.pop(n) for n in _settings.NAMES if n in kwargs and n != "timeout"}
    call = signature.bind(*args, **kwargs)
    keywords["timeout"] = call.arguments.pop("timeout", None)
    if dist.is_initialized():
        raise ValueError(
            "safe-dist: init was called twice: the default process group is already initialized. "
            "Call destroy_process_group() first, or safe_dist.install() to watch the existing group"
        )
    if _settings.switched_off():
        dist.init_process_group(**call.arguments, timeout=Settings(**keywords).timeout)
        return
    given = _given(keywords)
    _install().for_this_group = given
    dist.init_process_group(**call.arguments)


def install(**settings: Any) -> None:
    """Watches the group that a framework is going to create, or has created.

    Calling it again changes only the settings that it is given.
    """
    if _settings.switched_off():
        Settings(**settings)
        return
    given = _given(settings)
    installation = _install()
    installation.standing.update(given)
    installation.for_this_group.update(given)
    if session := Session.current:
        session.reconfigure(installation.settings)
    elif dist.is_initialized():
        if installation.start_tracing():
            Startup(installation.settings).attach()
        world = dist.group.WORLD
        limits = (c10d.get_timeout(c10d.backend_of(world, device)) for device in ("cuda", "cpu"))
        trace = Session.current.recorder.traces.default if Session.current else None
        passed = trace.torch_timeout if trace else next(filter(None, limits), None)
        usual = c10d.default_timeout(dist.get_backend())
        _announce(installation, None if passed == usual else passed, late=True)


def shutdown() -> None:
    """Undoes every patch and gives the timeouts back to torch. The process group stays."""
    global _installed
    if session := Session.current:
        session.leave(Leaving())
    installation, _installed = _installed, None
    if installation:
        installation.undo.close()
