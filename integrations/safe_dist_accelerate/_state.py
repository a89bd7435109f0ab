"""In a worker, run main-process work in sections, and warn if Accelerate is not distributed."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import safe_dist
from _safe_dist_shared import debug, say
from safe_dist_accelerate._launch import processes_launched

_Function = Callable[..., Any]

_CONTEXT_MANAGERS = ("main_process_first", "local_main_process_first")
_DECORATORS = (
    "on_main_process",
    "on_local_main_process",
    "on_last_process",
    "on_process",
    "on_local_process",
)
_RANK_VARIABLES = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK")


def _context_with_section(original: _Function) -> _Function:
    """Wrap a context manager such as `main_process_first`, so that its body runs in a section."""

    @contextlib.contextmanager
    @functools.wraps(original)
    def enter_section(*args: Any, **kwargs: Any) -> Iterator[None]:
        # In this order the barrier lies outside the section, so waiting earns no allowance.
        with original(*args, **kwargs), safe_dist.section(original.__name__):
            yield

    return enter_section


def _is_plain_function(function: object) -> bool:
    """Return whether a callable is a plain function that does its work before it returns.

    Classes and callable objects would lose their attributes to a wrapper.
    """
    return (inspect.isroutine(function) or isinstance(function, functools.partial)) and not (
        inspect.iscoroutinefunction(function)
        or inspect.isgeneratorfunction(function)
        or inspect.isasyncgenfunction(function)
    )


def _decorate_with_section(original: _Function) -> _Function:
    """Wrap a decorator such as `on_main_process`, so that its function runs in a section."""

    @functools.wraps(original)
    def decorate(self: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
        chosen = original(self, function, *args, **kwargs)
        if chosen is function and self.use_distributed and _is_plain_function(function):
            return safe_dist.section(original.__name__)(function)
        return chosen

    return decorate


@functools.cache
def _warn_once_if_not_distributed() -> None:
    """Warn on rank 0 if several processes were launched. Call it when there is no group."""
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    if (count := processes_launched()) > 1 and rank == "0":
        say(
            f"{count} processes were launched, but Accelerate is not distributed: each takes "
            "itself for the main process, and prepare and gather do not communicate. "
            "Likely no GPU is visible; to train on CPUs, set ACCELERATE_USE_CPU=true"
        )


@functools.cache
def _adapt_training_arguments(kind: Any) -> None:
    """Patch `TrainingArguments.main_process_first` to run its body in a section."""
    debug("Trainer's main_process_first now runs in a section")
    kind.main_process_first = _context_with_section(kind.main_process_first)


def _after_state_init(shared_state: dict[str, Any]) -> None:
    """Adapt Transformers and check the launch, each time that a `PartialState` is made."""
    # `TrainingArguments` has barriers of its own. It makes a state before it can use them, so
    # Transformers is met here whenever it is imported, and never has to be imported for this.
    kind = getattr(sys.modules.get("transformers.training_args"), "TrainingArguments", None)
    if hasattr(kind, "main_process_first"):
        _adapt_training_arguments(kind)
    if shared_state.get("distributed_type") == "NO":
        _warn_once_if_not_distributed()


@functools.cache
def adapt(partial_state: Any) -> None:
    """Patch `PartialState`, to which `Accelerator` and `AcceleratorState` both delegate."""
    debug("Accelerate's main-process work now runs in sections")
    for name in _CONTEXT_MANAGERS:
        setattr(partial_state, name, _context_with_section(getattr(partial_state, name)))
    for name in _DECORATORS:
        setattr(partial_state, name, _decorate_with_section(getattr(partial_state, name)))
    original = partial_state.__init__

    @functools.wraps(original)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _after_state_init(vars(self))

    partial_state.__init__ = initialise
    _after_state_init(partial_state._shared_state)
