"""The steps of a build run in child processes, so that a crash in one is only a failed step."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from safe_dist._compiled_tap.cache import BuildError

_LINES_SHOWN = 30
_LOOK_EVERY = 0.05


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"died of {signal.strsignal(-status)}" if status < 0 else f"exited with status {status}"


def _excerpt(log: Path) -> str:
    """A compiler's first error is at the top, and Python's at the bottom."""
    lines = log.read_text(errors="replace").splitlines()
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN // 2 : -_LINES_SHOWN // 2] = ["..."]
    return "".join(f"\n  {line[:300]}" for line in lines)


def _end(child: subprocess.Popen[bytes]) -> None:
    """A compiler's driver leaves the work to children of its own."""
    if child.returncode is None:  # Once it is reaped, its number may be anybody's.
        os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def run(
    what: str,
    commands: Sequence[Sequence[str]],
    *,
    scratch: Path,
    working_folder: Path | None,
    environment: Mapping[str, str],
    limit: float,
    meanwhile: Callable[[], None],
) -> None:
    """This runs the commands side by side, and raises as soon as one fails."""
    log = scratch / "log"
    deadline = time.monotonic() + limit
    with log.open("wb") as output, contextlib.ExitStack() as stack:
        children = []
        for command in commands:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=working_folder,
                env={**environment, "TMPDIR": str(scratch)},
                start_new_session=True,
            )
            stack.callback(_end, child)
            children.append(child)
        while (statuses := {child.poll() for child in children}) != {0}:
            if failed := next(filter(None, statuses), None):
                raise BuildError(f"{what} {_ending(failed)}{_excerpt(log)}")
            if time.monotonic() > deadline:
                raise BuildError(f"{what} did not finish in {limit:.0f} s{_excerpt(log)}")
            meanwhile()
            time.sleep(_LOOK_EVERY)
