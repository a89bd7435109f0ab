"""A runner builds its hooks only after the group, so this module reads their settings first."""

import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.registry import HOOKS, RUNNERS
from mmengine.runner import FlexibleRunner, Runner

from _safe_dist_shared import debug
from safe_dist_mmengine._hook import SafeDistHook
from safe_dist_mmengine._relay import relay
from safe_dist_mmengine._start import notice, start
from safe_dist_mmengine._strategy import check_model_in_time

_MMENGINES_KEYS = ("type", "priority", "_scope_")


def _class_of(hook: object) -> object:
    """This imports nothing, so that other hooks' modules are loaded when they always were."""
    if not isinstance(hook, dict):
        return type(hook)
    kind = dict.get(hook, "type")  # A ConfigDict's own `get` resolves lazy imports.
    return kind if isinstance(kind, type) else HOOKS.module_dict.get(str(kind).split(".")[-1])


def _our_hooks(options: Any) -> Iterator[Any]:
    defaults = options.get("default_hooks") or {}
    for hook in (*defaults.values(), *(options.get("custom_hooks") or ())):
        if isinstance(kind := _class_of(hook), type) and issubclass(kind, SafeDistHook):
            yield hook


def _settings_of(hook: Any) -> dict[str, Any]:
    if isinstance(hook, SafeDistHook):
        return hook._settings
    if _class_of(hook) is not SafeDistHook:
        return {}  # A subclass has keywords of its own, and passes on the settings when built.
    return {key: hook[key] for key in hook if key not in _MMENGINES_KEYS}


def _start_early(runner_class: Any) -> None:
    original = runner_class.__init__
    signature = inspect.signature(original)

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(self, *args, **kwargs)
        call.apply_defaults()
        hooks = list(_our_hooks(call.arguments))
        if not hooks:
            debug("standing down: the runner has no SafeDistHook")
        for hook in hooks:
            relay.follow(self)
            if start(_settings_of(hook), call.arguments["work_dir"]):
                notice(
                    "the process group was made before the runner, so SafeDistHook missed the "
                    "launch checks. Add safe_dist.install() before the line that makes it"
                )
        original(self, *args, **kwargs)
        if hooks:
            check_model_in_time(self)

    runner_class.__init__ = initialise


def _with_hook(cfg: Any) -> Any:
    """`--cfg-options` cannot add to a list, so the settings come as `safe_dist.timeout=10m`."""
    cfg = copy.deepcopy(cfg)
    settings = cfg.pop("safe_dist", None) or {}
    if not isinstance(settings, Mapping):
        raise ValueError(
            f"safe-dist: safe_dist={settings!r} is not a dict of settings; "
            "write, for example, safe_dist.timeout=10m"
        )
    hook = next(_our_hooks(cfg), None)
    if hook is None:
        ours = {"type": "safe_dist_mmengine.SafeDistHook", **settings}
        cfg["custom_hooks"] = [*(cfg.get("custom_hooks") or ()), ours]
    elif isinstance(hook, SafeDistHook):
        hook._settings.update(settings)
    else:
        hook.update(settings)
    return cfg


class SafeDistRunner(Runner):
    """This `runner_type` adds the hook if need be, where MMEngine ignores `custom_imports`."""

    @classmethod
    def from_cfg(cls, cfg: Any) -> Any:
        return super().from_cfg(_with_hook(cfg))


class SafeDistFlexibleRunner(FlexibleRunner):
    """This is `SafeDistRunner` for a config that is written for `FlexibleRunner`."""

    @classmethod
    def from_cfg(cls, cfg: Any) -> Any:
        return super().from_cfg(_with_hook(cfg))


_start_early(Runner)
_start_early(FlexibleRunner)
RUNNERS.register_module(module=SafeDistRunner)
RUNNERS.register_module(module=SafeDistFlexibleRunner)
