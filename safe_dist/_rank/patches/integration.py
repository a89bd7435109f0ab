"""Declare a patch, and install it so that its failure turns off nothing else."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from safe_dist import _log
from safe_dist._faults import swallow
from safe_dist._rank.patches.patching import replace

Wrapper = Callable[[Any], Any]


class Integration(NamedTuple):
    """Patches that work only together, so that either all are installed or none."""

    name: str
    module: str
    purpose: str
    """What the docs' table of patches gives as the reason."""
    patches: Mapping[str, Wrapper] = {}
    """Each key is a dotted name inside `module`, which is resolved at installation."""
    hook: Callable[[Any, contextlib.ExitStack], object] | None = None
    """Installs whatever is not a replaced attribute. It gets the module, and the undo stack."""
    shown_as: str = ""
    """What the docs' table lists, where the keys of `patches` would not do."""
    required: bool = False
    """Calls cannot be traced without it."""
    optional: bool = False
    """Some supported installations lack the module or all the targets, which is not reported."""
    lazy: bool = False
    """The module is never imported for the patch, which waits until the script has imported it."""

    def targets(self, module: Any) -> dict[tuple[Any, str], Wrapper]:
        """Return the wrapper for each `(owner, attribute)` that exists."""
        found = {}
        for path, wrapper in self.patches.items():
            *owners, name = path.split(".")
            owner = module
            for part in owners:
                owner = getattr(owner, part, None)
            if owner is not None and hasattr(owner, name):
                found[owner, name] = wrapper
        return found


def _is_imported(name: str) -> bool:
    """Return whether a module is in `sys.modules`, and no thread is still running its body."""
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


class Installer:
    """The process's installed integrations."""

    def __init__(self) -> None:
        self.installed: set[str] = set()
        self.failed: set[str] = set()
        self._waiting: dict[str, Integration] = {}
        self._undo = contextlib.ExitStack()
        self._notices: list[str] = []
        self._rank: int | None = None

    def install(self, integration: Integration) -> None:
        """Install an integration, unless that has been tried. Only a required one raises."""
        name = integration.name
        if name in self.installed or name in self.failed:
            return
        if integration.lazy and not _is_imported(integration.module):
            self._waiting[name] = integration
            return
        try:
            self._apply(integration)
        except Exception as error:
            if integration.required:
                raise
            swallow(f"patching {name}", error)
            self.failed.add(name)
            self._notices.append(f"the patch for {name} is turned off: {error!r:.200}")
            self.announce(self._rank)

    def _apply(self, integration: Integration) -> None:
        try:
            module = importlib.import_module(integration.module)
        except ImportError:
            if integration.optional:
                return
            raise
        targets = integration.targets(module)
        if integration.optional and integration.patches and not targets:
            return
        if len(targets) < len(integration.patches):
            raise AttributeError(f"{integration.module} lacks {' or '.join(integration.patches)}")
        with contextlib.ExitStack() as undo:
            for target, wrapper in targets.items():
                undo.callback(replace(target, wrapper))
            if integration.hook:
                integration.hook(module, undo)
            self._undo.push(undo.pop_all())
        self.installed.add(integration.name)

    def install_imported(self) -> None:
        """Install the lazy integrations whose modules the script has imported since."""
        for name, integration in self._waiting.copy().items():
            # `pop` is atomic, so only one thread installs it.
            if _is_imported(integration.module) and self._waiting.pop(name, None) is not None:
                self.install(integration)

    def announce(self, rank: int | None) -> None:
        """Print the failures so far, once the rank is known. Rank 0 prints them for the job."""
        self._rank = rank
        while rank is not None and self._notices:
            notice = self._notices.pop(0)
            if rank == 0:
                _log.say(notice)

    def uninstall(self) -> None:
        self.installed.clear()
        self.failed.clear()
        self._waiting.clear()
        self._notices.clear()
        self._rank = None
        self._undo.close()


installer = Installer()
