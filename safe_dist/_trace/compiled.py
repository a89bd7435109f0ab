"""This module puts the compiled tap in front of the Python tap, and fills its cache.

The compiled tap hashes a call's arguments and stack. If a shortcut has that key, and nothing
unusual is going on, it records the call itself. Otherwise the Python kernel gets the call, through
a twin of the operator, and leaves a shortcut for the next time.
"""

import contextlib
import functools
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from safe_dist._backends.generic import Ticket
from safe_dist._compat import dispatcher, targets
from safe_dist._compat.dynamo import uncompiled
from safe_dist._settings import Settings
from safe_dist._trace import tap, waits
from safe_dist._trace.activity import activity, this_thread
from safe_dist._trace.groups import GroupTrace, Head
from safe_dist._trace.operations import KINDS
from safe_dist._trace.patching import Function, replace
from safe_dist._trace.pending import Call, Description
from safe_dist._trace.recorder import Current, Recorder

_TWINS = "safe_dist"
_SHORTCUTS_KEPT = 8192


class _Shortcut(NamedTuple):
    """compiled_tap.cpp reads the fields by their places."""

    trace: GroupTrace
    settings: Settings
    """It holds only while these are in force."""
    serves: Callable[[FrameType | None], str] | None
    descriptions: dict[str, Description]
    """The key is what the call serves. A group of one rank needs none."""


@uncompiled
def _remember(
    module: ModuleType, recorder: Recorder, trace: GroupTrace, what: Description | None
) -> None:
    settings = recorder.settings
    if settings.strict or settings.check_finite:
        return
    shortcuts = recorder.shortcuts
    if len(shortcuts) >= _SHORTCUTS_KEPT:
        shortcuts.clear()
    site = what and what.known_site
    key = module.key(recorder, False)
    if key is not None and site and site.borrows:
        shortcuts[key] = None  # The main thread's frames have to be hashed too.
        key = module.key(recorder, True)
    if key is None:
        return
    old = shortcuts.get(key)
    descriptions = old.descriptions if old and old.trace is trace else {}
    if what:
        descriptions[what.serves] = what
    serves = site.serves if site and site.caller else None
    shortcuts[key] = _Shortcut(trace, settings, serves, descriptions)


@uncompiled
def _wait_failed(work: Any, raise_again: Function) -> None:
    waits.for_work(raise_again)(work)


@functools.cache
def _prepare(module: ModuleType) -> tuple[Any, dict[str, Function], list[tuple[str, str]]]:
    """This gives the twins' library, the kernels that have no twin, and the operators that do.

    The twins stay for good, since a thread may be on its way to one when the tap is taken out.
    """
    nothing: Any = None
    module.prepare(
        Current=Current,
        blank_call=Call(nothing, nothing, 0.0, 0),
        blank_ticket=Ticket(0, None, messages=False),
        Head=Head,
        activity=activity,
        this_thread=this_thread,
        recover=tap.recover,
        wait_failed=_wait_failed,
        blocked_in=waits.blocked_in,
    )
    library = torch.library.Library(_TWINS, "FRAGMENT")
    alone = tap.kernels(functools.partial(_remember, module))
    twinned = {("c10d", name): alone.pop(name) for name in list(alone) if KINDS[name].has_shortcut}
    twinned |= {(dispatcher.FUNCTIONAL, name): kernel for name, kernel in waits.kernels().items()}
    for (namespace, name), kernel in twinned.items():
        dispatcher.define_twin(library, namespace, name, kernel)
    return library, alone, list(twinned)


def install(module: ModuleType, undo: contextlib.ExitStack) -> None:
    _, alone, twinned = _prepare(module)
    undo.callback(dispatcher.register(alone))
    undo.callback(module.remove_kernels)
    for namespace, name in twinned:
        module.add_kernel(namespace, name, f"{_TWINS}::{name}")
    undo.callback(replace(targets.WAIT, lambda wait: module.wait(wait, waits.for_work(wait))))
