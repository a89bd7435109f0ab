"""What `safe_dist.pth` runs in every interpreter: it notes which imports to act on, and no more.

Every Python program pays for this file, so it imports only what the interpreter has already loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Action = Callable[[Any], None]

_YES = ("1", "true", "yes", "y", "on")
_NO = ("0", "false", "no", "n", "off")


def switch() -> "bool | None":
    """What `SAFE_DIST` says, if anything."""
    word = os.environ.get("SAFE_DIST", "").strip().lower()
    return True if word in _YES else False if word in _NO else None


def say(text: str) -> None:
    if sys.stderr:
        sys.stderr.write(f"safe-dist: {text}\n")


class _Loader:
    """Stands in for a module's own loader until the module has run."""

    def __init__(self, spec: "ModuleSpec", action: "Action") -> None:
        self._spec, self._action = spec, action
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        try:
            self._action(module)
        except Exception as error:
            say(f"{module.__name__} cannot be adapted ({error!r}); going on without")


class _AfterImport:
    """A finder that finds nothing of its own."""

    def __init__(self, actions: "dict[str, Action]") -> None:
        self._actions = actions
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # Other libraries' finders delegate in the same way, and would come back here for ever.
        if name not in self._actions or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path:
                spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec, self._actions[name])
                    return spec
            return None
        finally:
            self._finding.discard(name)


def _install_at_first_group(c10d: "Any") -> None:
    """Launchers import torch too, but make no group, and so never load safe_dist."""
    import functools

    original, due = c10d.init_process_group, True

    @functools.wraps(original)
    def init_process_group(*args: "Any", **kwargs: "Any") -> "Any":
        nonlocal due
        if due:
            try:
                from safe_dist import install
            except Exception as error:
                say(f"not watching this job: safe_dist cannot be imported ({error!r})")
            else:
                install()  # It patches `original` in place.
            due = False
        return original(*args, **kwargs)

    c10d.init_process_group = init_process_group


def _adapt_accelerate_config(config_args: "Any") -> None:
    from safe_dist_accelerate import _config_file

    _config_file.adapt(config_args)


def _adapt_accelerate_state(state: "Any") -> None:
    from safe_dist_accelerate import _state

    _state.adapt(state.PartialState)


def _is_accelerates_command() -> bool:
    if sys.argv[0] == "-m":
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m").startswith("accelerate.commands.")
    program = os.path.basename(sys.argv[0]).removesuffix(".exe")
    return program in ("accelerate", "accelerate-launch", "accelerate-config")


def start() -> None:
    # In a virtual environment Python can read a .pth file twice.
    if any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        return
    wanted, accelerates_command = switch(), _is_accelerates_command()
    # Even when switched off, Accelerate's command must not refuse a config for its block.
    if wanted is False and not accelerates_command:
        return
    actions: dict[str, Action] = {
        "accelerate.commands.config.config_args": _adapt_accelerate_config
    }
    if wanted and not accelerates_command:
        actions["torch.distributed.distributed_c10d"] = _install_at_first_group
        actions["accelerate.state"] = _adapt_accelerate_state
    sys.meta_path.insert(0, _AfterImport(actions))
