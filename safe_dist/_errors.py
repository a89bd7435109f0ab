"""The exceptions that safe_dist raises."""

from typing import Any, ClassVar

from torch.distributed import DistError, DistNetworkError, DistStoreError

from safe_dist._model.finding import Finding


class DistributedError(DistError):
    """The job's ranks fell out of step. `finding` says how."""

    __module__ = "safe_dist"
    # An exception sent to another thread is only a class, which Python calls with no arguments.
    _latest: ClassVar[Finding] = Finding("", "error", [], "the job was stopped", "")

    def __init__(self, finding: Finding | str | None = None) -> None:
        # DataLoader and futures rebuild an exception from its text.
        self.finding: Finding = finding if isinstance(finding, Finding) else self._latest
        own = f"[{self.finding.code}] {self.finding.summary}"
        super().__init__(finding if isinstance(finding, str) else own)

    def _saying(self, torchs_words: str) -> "DistributedError":
        """Append torch's message for the same failure, which scripts match, and return self."""
        if torchs_words:
            self.args = (f"{self} ({torchs_words})",)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.finding,)


class LaunchError(DistributedError, ValueError):
    """A launch that cannot work.

    torch raises `ValueError` for a missing variable, which scripts catch to run on their own.
    """


class RendezvousError(DistributedError, DistNetworkError, DistStoreError):
    """Ranks that did not meet. It has torch's own types, which scripts catch to try again."""

    __module__ = "safe_dist"
    __qualname__ = "DistributedError"

    def __reduce__(self) -> tuple[Any, ...]:
        return DistributedError, (self.finding,)


class RankZeroError(RuntimeError):
    """Work that one rank did for all raised an exception there. The message has its traceback."""

    __module__ = "safe_dist"
