"""Load the MMEngine adapter when a config has a top-level `safe_dist` key.

Every program that imports MMEngine's runners runs this, so safe_dist is imported only on demand.
"""

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from _safe_dist_shared import debug, parse_switch, say, say_on_first_rank

_KEY = "safe_dist"
_MERGING_KEYS = ("_delete_", "_scope_")
"""MMEngine leaves these in a dict that had nothing to be merged with."""


def _warn_of_misspelled_key(cfg: Any) -> None:
    """Print a notice for a config key that looks like a misspelling of `safe_dist`."""
    for key in cfg:
        letters = str(key).lower().replace("-", "").replace("_", "")
        if letters == "safedist" and isinstance(cfg[key], Mapping):
            say_on_first_rank(f"ignoring the config's key {key!r}; did you mean {_KEY!r}?")


def _settings_in(cfg: Any) -> dict[str, Any] | None:
    """Return the settings in a config, or None if it does not turn safe_dist on."""
    if _KEY not in cfg:
        _warn_of_misspelled_key(cfg)
        return None
    value = cfg[_KEY]
    if isinstance(value, Mapping):
        return {str(name): value[name] for name in value if name not in _MERGING_KEYS}
    # A pure-Python config keeps what it imports among its keys.
    if value is None or isinstance(value, ModuleType):
        return None
    if (wanted := parse_switch(value)) is not None:
        return {} if wanted else None
    complaint = (
        f"{_KEY}={value!r} is not a dict of settings; write, for example, "
        f'{_KEY} = dict(timeout="10m"), or {_KEY}.timeout=10m after --cfg-options'
    )
    if isinstance(value, str):
        raise ValueError(f"safe-dist: {complaint}")
    # A job that knows nothing of safe_dist may have a safe distance by this name, and must run.
    say_on_first_rank(f"ignoring a key of the config: {complaint}")
    return None


@functools.cache
def adapt(runner_class: Any) -> None:
    """Patch a runner class's `__init__` to act on the config's `safe_dist` key.

    `from_cfg` would not do, since projects' own runners often override it.
    """
    original = runner_class.__init__

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        """Run the runner's `__init__`, through the adapter if the config or script asks."""
        cfg = kwargs.get("cfg")
        is_config = isinstance(cfg, dict | sys.modules["mmengine.config"].Config)
        settings = _settings_in(cfg) if is_config else None
        if settings is not None or "safe_dist_mmengine" in sys.modules:
            try:
                from safe_dist_mmengine._runners import initialise_watched
            except Exception as error:
                say(f"not watching this job: safe_dist cannot be imported ({error!r})")
                debug("standing down", error)
            else:
                return initialise_watched(original, settings, self, *args, **kwargs)
        original(self, *args, **kwargs)

    runner_class.__init__ = initialise
