"""Run rank 0's lone work in sections, where no hook points surround it."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import safe_dist

_SAVE_SECTION_NAME = "saving a checkpoint"
_wrappers: set[Callable[..., Any]] = set()


def _make_section(instance: object, method: str, name: str) -> None:
    """Patch a method of the instance's class, once, to run in a section called `name`."""
    # On the class: a wrapper on the instance would stop it from being pickled for a process pool.
    original = inspect.getattr_static(type(instance), method, None)
    if inspect.isfunction(original) and original not in _wrappers:
        wrapper = safe_dist.section(name)(original)
        _wrappers.add(wrapper)
        setattr(type(instance), method, wrapper)


@functools.cache
def _make_section_after_gathering(strategy_class: Any) -> None:
    """Start the section at `callback`, which FSDPStrategy calls once it has gathered the shards.

    A rank that waited for the shards inside the section would lend its allowance to a stuck peer.
    """
    original = strategy_class.save_checkpoint

    @functools.wraps(original)
    def save_checkpoint(*args: Any, callback: Any = None, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as sections:

            def after_gathering(checkpoint: Any) -> None:
                """Enter the section, and then run the caller's own callback."""
                sections.enter_context(safe_dist.section(_SAVE_SECTION_NAME))
                if callback is not None:
                    callback(checkpoint)

            return original(*args, callback=after_gathering, **kwargs)

    strategy_class.save_checkpoint = save_checkpoint


def cover_checkpoints(runner: Any) -> None:
    """Make a runner save its checkpoints in a section."""
    strategy_class: Any = type(getattr(runner, "strategy", None))
    if strategy_class.__name__ == "FSDPStrategy":
        _make_section_after_gathering(strategy_class)
    else:
        _make_section(runner, "save_checkpoint", _SAVE_SECTION_NAME)


def cover_metrics(loop: Any) -> None:
    """Make each metric of a loop's evaluator run `compute_metrics` in a section."""
    # Not all of `evaluate`: a rank waiting in there would lend its allowance to a stuck peer.
    for metric in getattr(getattr(loop, "evaluator", None), "metrics", None) or ():
        _make_section(metric, "compute_metrics", "computing metrics")
