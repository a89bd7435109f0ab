"""Starts a session around torch's `init_process_group`, or after it."""

import contextlib
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from safe_dist import _log
from safe_dist._compat import c10d
from safe_dist._diagnose import launch
from safe_dist._errors import DistributedError, LaunchError
from safe_dist._guards import model_check
from safe_dist._launch import rendezvous
from safe_dist._launch.handshake import FAILED, READY, WAITING, InitHandshake
from safe_dist._launch.rank_info import rank_info
from safe_dist._launch.rendezvous import BadLaunchError, Rendezvous
from safe_dist._model.digest import fingerprint
from safe_dist._model.finding import Diagnosis
from safe_dist._model.rank_info import RankInfo
from safe_dist._native import process
from safe_dist._report.publisher import Publisher, new_run_name, tell_loggers
from safe_dist._runtime.session import Session
from safe_dist._settings import Settings
from safe_dist._store.client import FolderClient, StoreClient, TorchClient
from safe_dist._trace.pending import is_link_failure
from safe_dist._trace.recorder import Current
from safe_dist._trace.snapshots import Leaving

_BRIEFLY = 1.0
"""The wait for the roll call, before torch's rendezvous and after: a peer may have no safe_dist."""
_FOR_A_SUSPECT_LAUNCH = 30.0


class Startup:
    latest: "Startup | None" = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._began = time.monotonic()
        self._inside_torch = False
        self._finished = False
        self._spared: set[int] = set()
        self._handshake: InitHandshake | None = None
        self._client: StoreClient | None = None

    def initialise(self, call_torch: Callable[[], None], arguments: dict[str, Any]) -> None:
        backend = str(arguments.get("backend") or "").lower()
        limit: timedelta = arguments.get("timeout") or c10d.default_timeout(backend)
        try:
            place = rendezvous.find(
                arguments.get("init_method"),
                arguments.get("store"),
                arguments.get("rank", -1),
                arguments.get("world_size", -1),
            )
            if place:
                self._let_the_last_store_go(place)
                warn_after = self._settings.warn_after.total_seconds()
                client = place.connect(limit.total_seconds(), warn_after)
        except BadLaunchError as refusal:
            self._refuse(refusal.diagnosis, "")
        except (OSError, RuntimeError, ValueError, TypeError):
            place = None  # torch will meet the same fault, or else the session attaches late.
        if place is None:
            call_torch()
            return self.attach()
        session = self._open(place, client, backend, 0)
        try:
            self._run_torch(call_torch, limit.total_seconds())
        except BaseException:
            session.leave(Leaving())
            raise
        finally:
            place.server, self._finished = None, True

    def attach(self) -> None:
        world: Any = dist.group.WORLD
        backend = str(dist.get_backend())
        if backend in ("mpi", "fake"):
            return _log.say(
                f"not watching this job: the backend {backend} has no store to talk over"
            )
        place = Rendezvous(dist.get_rank(), world.size(), store=c10d.group_store(world))
        place.attached_late = self._finished = True
        try:
            client = place.connect(0, 0)
        except (OSError, RuntimeError) as error:
            return _log.say(f"not watching this job: its store cannot be reached ({error})")
        session = self._open(place, client, backend, c10d.calls_so_far(world))
        session.recorder.traces.adopt_all()
        session.settled.wait(2 * _BRIEFLY)

    def _open(
        self, place: Rendezvous, client: StoreClient, backend: str, calls_before: int
    ) -> Session:
        settings = self._settings
        self._place, self._client = place, client
        self._info: RankInfo = rank_info(place, backend, settings, calls_before)
        self._session = session = Session(
            settings, place.rank, place.world, client, model_check.before_wrap
        )
        session.explain_unwatched, session.on_leaving = self._absentees, self.abandon
        Session.current, Current.recorder, Startup.latest = session, session.recorder, self
        if problem := session.recorder.journal.problem:
            _log.say(f"rank {place.rank} keeps its trace in memory only: {problem}")
        self._handshake = InitHandshake(
            client,
            self._info,
            fresh_store=place.is_fresh,
            warn_after=settings.warn_after.total_seconds(),
            settled=self._settle,
        )
        self._handshake.start()
        return session

    def _run_torch(self, call_torch: Callable[[], None], limit: float) -> None:
        handshake, gpus = self._handshake, self._info.gpus
        assert handshake
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        suspect = gpus is not None and (
            not gpus or (local.isdecimal() and int(local) > len(gpus) > 1)
        )
        handshake.wait(_FOR_A_SUSPECT_LAUNCH if suspect else _BRIEFLY)
        handshake.looked.wait(limit)
        if handshake.again and isinstance(self._client, TorchClient):
            self._begin_afresh(handshake, limit)
        self._spared = process.connections_to(self._place.port) if self._place.port else set()
        self._inside_torch = True
        self._refuse_if_failed()
        try:
            call_torch()
        except DistributedError:
            raise
        except RuntimeError as error:
            self._refuse_if_failed()
            roll = handshake.roll
            cause = roll.diagnosis if roll.state == READY else self._absentees()
            if cause and is_link_failure(error):
                handshake.give_up(cause)
                self._refuse(cause, handshake.run)
            raise
        finally:
            self._inside_torch = False
        handshake.wait(_BRIEFLY)
        self._refuse_if_failed()

    def _begin_afresh(self, handshake: InitHandshake, limit: float) -> None:
        """gloo would dial the last attempt's addresses, so torch gets a fresh prefix too.

        All ranks had safe_dist last time, so here it is safe to wait for every one of them.
        """
        if not handshake.wait(limit) and (cause := self._absentees()):
            handshake.give_up(cause)
            self._refuse(cause, handshake.run)
        if handshake.roll.state == READY and handshake.roll.again:
            self._session.recorder.store_prefix = handshake.run

    def _absentees(self) -> Diagnosis | None:
        if not self._handshake or self._handshake.roll.state != WAITING:
            return None
        present = self._handshake.roll.present
        if not launch.absent(self._info, present) or (self._finished and not self._lazy()):
            return None
        return launch.incomplete(self._info, present, time.monotonic() - self._began)

    def _lazy(self) -> bool:
        """On gloo, `init` returns only once everyone has come, with or without safe_dist."""
        traces = self._session.recorder.traces.all
        return not self._place.attached_late and all(
            trace.on_device and trace.head[0] <= 2 for trace in traces
        )

    def _settle(self, handshake: InitHandshake) -> None:
        """On the roll call's thread."""
        roll, session = handshake.roll, self._session
        try:
            if roll.state == READY:
                session.watch(handshake.run, roll)
            elif roll.state == FAILED and roll.diagnosis and self._finished:
                session.publisher = Publisher(handshake.run, self._settings.report_dir)
                session.act_on(roll.diagnosis)
            elif roll.state == FAILED and self._inside_torch and self._settings.on_error != "warn":
                self._free_main_thread()
        except Exception as error:
            session.give_up_tracing(error)
        session.settled.set()

    def _free_main_thread(self) -> None:
        """It waits in torch's rendezvous, which ends only with its connection to the store."""
        deadline = time.monotonic() + 2
        while self._inside_torch and self._place.port and time.monotonic() < deadline:
            process.cut_connections(self._place.port, self._spared)
            time.sleep(0.05)

    def _refuse_if_failed(self) -> None:
        assert self._handshake
        roll, run = self._handshake.roll, self._handshake.run
        if roll.state != FAILED or not roll.diagnosis:
            return
        if self._settings.on_error == "warn":
            self._session.publisher = Publisher(run, self._settings.report_dir)
            return self._session.act_on(roll.diagnosis)
        self._inside_torch = False
        self._refuse(roll.diagnosis, run, linger=self._place.hosts_store)

    def _refuse(self, diagnosis: Diagnosis, run: str, *, linger: bool = False) -> NoReturn:
        """Only raises, whatever `on_error` says: there is no job yet, and a script may retry."""
        # Processes that never met know each other by their launcher and their complaint.
        shared = run or f"{fingerprint((os.getppid(), diagnosis.summary, time.time() // 20)):x}"
        publisher = Publisher(run or new_run_name(), self._settings.report_dir, shared)
        finding, _ = publisher.publish(diagnosis, "error")
        tell_loggers(finding)
        if linger:
            time.sleep(_BRIEFLY)  # The others read the verdict from this process's store.
        raise LaunchError(finding) from None

    def abandon(self) -> None:
        if self._handshake:
            self._handshake.close()
            if (
                isinstance(self._client, FolderClient)
                and not self._session.run
                and self._handshake.run
            ):
                with contextlib.suppress(OSError):
                    self._client.remove(self._handshake.run)

    @staticmethod
    def _let_the_last_store_go(place: Rendezvous) -> None:
        """Its host lingers for a last comparison, and must not be taken for the new one."""
        last = Startup.latest
        if last is None or not place.is_fresh or place.rank == 0 or last._place.port != place.port:
            return
        if isinstance(last._client, TorchClient) and last._client.descriptor is not None:
            process.hung_up(last._client.descriptor, wait=4.5)
