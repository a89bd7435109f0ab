"""`safe-dist build-tap` builds the compiled tap, and shows its steps on stderr."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator

from safe_dist._cli.terminal import BAD_INPUT, OK, InputError, answer
from safe_dist._compiled_tap.builder import build
from safe_dist._compiled_tap.cache import BuildError
from safe_dist._log import printable
from safe_dist._settings import TAP_VARIABLE, wants_python_tap

_SECONDS_A_DOT = 2


@contextlib.contextmanager
def _step(title: str) -> Iterator[Callable[[], None]]:
    """A line that only grows reads well on a terminal and in a log."""
    began = time.monotonic()
    dots = 0

    def write(text: str) -> None:
        print(printable(text), end="", file=sys.stderr, flush=True)

    def meanwhile() -> None:
        nonlocal dots
        if time.monotonic() - began >= dots * _SECONDS_A_DOT:
            dots += 1
            write(".")

    write(f"safe-dist: {title} ")
    try:
        yield meanwhile
    except BaseException as error:
        write(" failed\n" if isinstance(error, Exception) else " interrupted\n")
        raise
    write(f" {time.monotonic() - began:.0f} s\n")


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Otherwise the compiler would outlive the command. `nohup` keeps its effect."""
    with contextlib.ExitStack() as stack:
        for number in signal.valid_signals():
            ends = getattr(number, "name", "") in ("SIGTERM", "SIGHUP")
            if ends and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def build_tap(options: argparse.Namespace) -> int:
    try:
        turned_off = wants_python_tap(os.environ)
    except ValueError as error:
        print(printable(str(error)), file=sys.stderr)
        return BAD_INPUT
    try:
        with _termination_as_interrupt():
            path, is_new = build(_step)
    except (BuildError, OSError) as error:
        raise InputError(f"no compiled tap, so jobs keep the Python tap: {error}") from None
    state = "built" if is_new else "already built"
    text = (
        f"The compiled tap is {state}, and passed its test: {path}\n"
        "Jobs that have this Python, torch and cache folder use it from their next start"
    )
    text += f", once {TAP_VARIABLE}=python is unset." if turned_off else "."
    answer(text, {"path": str(path), "compiled": is_new}, as_json=options.json)
    return OK
