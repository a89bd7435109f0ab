"""This module makes sections of rank 0's lone work, where no hook points surround it."""

import inspect
from collections.abc import Callable
from typing import Any

import safe_dist

_wrappers: set[Callable[..., Any]] = set()


def _make_section(instance: object, method: str, name: str) -> None:
    # On the class: a wrapper on the instance would stop it from being pickled for a process pool.
    original = inspect.getattr_static(type(instance), method, None)
    if inspect.isfunction(original) and original not in _wrappers:
        wrapper = safe_dist.section(name)(original)
        _wrappers.add(wrapper)
        setattr(type(instance), method, wrapper)


def cover_checkpoints(runner: Any) -> None:
    _make_section(runner, "save_checkpoint", "saving a checkpoint")


def cover_metrics(loop: Any) -> None:
    # Not all of `evaluate`: a rank waiting in there would lend its allowance to a stuck peer.
    for metric in getattr(getattr(loop, "evaluator", None), "metrics", None) or ():
        _make_section(metric, "compute_metrics", "computing metrics")
