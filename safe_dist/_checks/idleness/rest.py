"""The rest clock says for how long a rank has done nothing that counts as work."""

from safe_dist._rank.evidence import main_thread
from safe_dist._rank.stop import spared

_BETWEEN_LOOKS = 1.0


class RestClock:
    """Only the watchdog's thread uses this.

    A save, a signal handler, an import, `init` and `torch.compile` show no progress, and are work
    all the same, for up to `section_timeout`.
    """

    def __init__(self) -> None:
        self._looked = 0.0
        self._worked = 0.0

    def read(self, now: float, progressed: float, section_timeout: float) -> float:
        due = now - max(progressed, self._looked) >= _BETWEEN_LOOKS
        if due and now - progressed < section_timeout:
            self._looked = now
            prepares = main_thread.starts_the_group() or main_thread.imports_or_compiles()
            if prepares or spared.is_working():
                self._worked = now
        return round(now - max(progressed, self._worked), 1)
