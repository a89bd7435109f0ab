"""The guards know this much of the session that watches the job."""

import os
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from safe_dist._errors import DistributedError
from safe_dist._model.finding import Diagnosis
from safe_dist._rank.stop.raiser import Raiser
from safe_dist._rank.stop.stopper import Stopper
from safe_dist._rank.stop.unwatched import publish_unwatched
from safe_dist._rank.trace.recorder import Recorder
from safe_dist._settings import Settings, resolve
from safe_dist._store.client import StoreClient


@dataclass
class GuardContext:
    """The init handshake sets `run` before `settled`. The script's threads use the rest."""

    current: ClassVar["GuardContext | None"] = None

    recorder: Recorder
    stopper: Stopper
    raiser: Raiser
    client: StoreClient
    run: str = ""
    """This is empty unless all ranks have announced themselves."""
    settled: threading.Event = field(default_factory=threading.Event)
    """The init handshake is over, one way or another."""
    uses: Counter[tuple[str, str]] = field(default_factory=Counter)
    """This counts each group's uses of each guard, which the ranks make in one order."""

    @property
    def watched(self) -> bool:
        return self.stopper.to_watchdog is not None


def settings() -> Settings:
    context = GuardContext.current
    return context.recorder.settings if context else resolve({}, os.environ)


def fail(diagnosis: Diagnosis) -> None:
    """This raises, unless `on_error` is `warn`."""
    if context := GuardContext.current:
        return context.raiser.fail(diagnosis)
    finding = publish_unwatched(diagnosis, settings())
    if settings().on_error != "warn":
        raise DistributedError(finding)
