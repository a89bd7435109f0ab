"""These patches see what the tap cannot. docs/architecture.md names them all."""

import contextlib
import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.compiler import is_compiling

from safe_dist._compiled_tap import built, compiled
from safe_dist._faults import tolerate
from safe_dist._model.pace import BACKWARD, FORWARD, LOADER, REST
from safe_dist._model.places import at
from safe_dist._rank.evidence.serving import micro_batches
from safe_dist._rank.patches import (
    caught,
    coalescing,
    controls,
    creation,
    loaders,
    silent_patches,
    waits,
)
from safe_dist._rank.patches.patching import Function, Undo, WarningsPastWrappers, replace
from safe_dist._rank.torch_api import ddp, dispatcher, targets
from safe_dist._rank.torch_api.dispatcher import in_backward
from safe_dist._rank.torch_api.dynamo import transparent, uncompiled
from safe_dist._rank.trace import pass_progress, tap
from safe_dist._rank.trace.activity import activity, this_thread
from safe_dist._rank.trace.recorder import Current
from safe_dist._stacks import frames, stack_dump


def _backward(original: Function) -> Function:
    @transparent
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (recorder := Current.recorder) is None:
            return original(*args, **kwargs)
        # Reentrant checkpointing nests backward passes, and `autograd.grad` feeds no reducer.
        outermost = not (in_backward() or this_thread.guard)
        counts = outermost and kwargs.get("accumulate_grad")
        recorder.training.backwards += outermost
        volume = recorder.training.volume
        if counts:
            recorder.training.backward_began()
            recorder.stopwatch.enter(BACKWARD)
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            recorder.explain(error)
            recorder.caught(error)
            raise
        if counts:
            recorder.stopwatch.enter(REST)
            recorder.replicas.backward_ended(recorder.training.volume - volume)
            recorder.guarded(recorder.training.backward_ended)
            recorder.poll_all()
        return result

    return run_backward


def _ddp_init(original: Function) -> Function:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if (recorder := Current.recorder) is None:
            original(self, *args, **kwargs)
            return
        recorder.training.wraps += 1
        recorder.training.unusual = True
        try:
            original(self, *args, **kwargs)
        except RuntimeError as error:
            recorder.explain(error)
            raise
        recorder.poll_all()
        silent_patches.wrapped(recorder, self)
        recorder.training.wrapped(self)

    return __init__


def _ddp_verify(original: Function) -> Function:
    """DDP calls this just before its first collective, once it has accepted its arguments."""

    def verify(*args: Any, **kwargs: Any) -> Any:
        if (recorder := Current.recorder) and (model := ddp.being_built(sys._getframe(1))):
            recorder.hooks.before_wrap(*model)
        return original(*args, **kwargs)

    return verify


def _ddp_forward(original: Function) -> Function:
    @uncompiled
    def _pre_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (recorder := Current.recorder) is None:
            return original(self, *args, **kwargs)
        recorder.training.forward(self, sys._getframe(1))
        try:
            result = original(self, *args, **kwargs)
        except RuntimeError as error:
            recorder.explain(error)
            raise
        recorder.stopwatch.enter(FORWARD)
        recorder.training.forward_synced(self)
        silent_patches.forward(recorder, self, (args, kwargs))
        if recorder.pending:
            recorder.poll_all()
        return result

    return _pre_forward


def _join(change: int, original: Function) -> Function:
    def enter_or_exit(*args: Any) -> Any:
        if recorder := Current.recorder:
            recorder.training.joins += change
            recorder.replicas.joined()
        return original(*args)

    return enter_or_exit


@uncompiled
def _enter(phase: str) -> None:
    if recorder := Current.recorder:
        recorder.stopwatch.enter(phase)


@uncompiled
def _note_caught(error: BaseException, *, logged: bool = False) -> None:
    if recorder := Current.recorder:
        recorder.caught(error, logged=logged)


@uncompiled
def _asked_for_a_batch(batches: Any, *, gave: bool) -> None:
    if recorder := Current.recorder:
        training = recorder.training
        with tolerate("following a DataLoader", Exception):
            work = training.forwards + training.evaluations + training.backwards
            done = loaders.Done(recorder.journal.serial, work)
            training.unusual |= training.passes.asked(batches, sys._getframe(1), done, gave=gave)


def _next_batch(original: Function) -> Function:
    @transparent
    def __next__(self: Any) -> Any:
        if is_compiling():
            return original(self)
        activity.loading = weakref.ref(self)
        _enter(LOADER)
        try:
            batch = original(self)
        except StopIteration:
            _asked_for_a_batch(self, gave=False)
            raise
        except Exception as error:
            _note_caught(error)
            raise
        finally:
            activity.loading = None
            _enter(REST)
        _asked_for_a_batch(self, gave=True)
        pass_progress.note_batch(self)
        activity.batches += 1
        return batch

    return __next__


def _loader_length(original: Function) -> Function:
    @transparent
    def __len__(self: Any) -> Any:
        length = original(self)
        if not is_compiling() and (recorder := Current.recorder):
            with tolerate("noting a loader's length", Exception):
                recorder.training.passes.measured(self, length)
        return length

    return __len__


def _worker_loop(original: Function) -> Function:
    return functools.partial(
        stack_dump.run_worker, _Loop(original), os.getpid(), activity.stack_file
    )


class _Loop:
    """A spawned worker finds torch's own loop under its usual name."""

    def __init__(self, original: Function | None = None) -> None:
        self._original = original

    def __call__(self, *args: Any) -> None:
        if self._original is None:
            replace(targets.FETCH, loaders.marking_fetch)
        (self._original or getattr(*targets.WORKER_LOOP))(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loop, ()


def _estimate_time(original: Function) -> Function:
    @contextlib.contextmanager
    def estimate(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with original(*args, **kwargs) as result:
            this_thread.simulating = True
            try:
                yield result
            finally:
                this_thread.simulating = False

    return estimate


def _lengthen_timeouts(original: Function) -> Function:
    """After a hit in its cache, Inductor allows for peers that still have to compile."""

    def lengthen(timeout: Any) -> Any:
        if recorder := Current.recorder:
            recorder.traces.lengthen(timeout.total_seconds())
        return original(timeout)

    return lengthen


def _scale_loss(original: Function) -> Function:
    @transparent
    def scale(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (recorder := Current.recorder) and self.is_enabled():
            recorder.finite.scaling = True
        return original(self, *args, **kwargs)

    return scale


@uncompiled
def _after_step(optimizer: Any, *_: Any) -> None:
    if not is_compiling():
        activity.note_step()
        if (recorder := Current.recorder) and not this_thread.guard:
            recorder.training.stepped(optimizer)
            silent_patches.after_step(recorder, optimizer)


def _thread_crash(original: Function) -> Function:
    """The rank goes on without the thread, so a later report has to mention it."""

    def excepthook(crash: Any) -> Any:
        if crash.thread and crash.exc_type is not SystemExit:
            site = frames.describe_site(frames.walk_traceback(crash.exc_traceback))
            error = crash.exc_type.__name__
            activity.note = f"thread {crash.thread.name!r:.60} died of {error}{at(site)}"
        return original(crash)

    return excepthook


def _bar_update(original: Function) -> Function:
    @transparent
    def update(self: Any, n: Any = 1) -> Any:
        if n and not is_compiling():
            pass_progress.note_bar_update(self, n)
        return original(self, n)

    return update


def _bar_iterate(original: Function) -> Function:
    """A disabled bar, the usual kind on all ranks but one, never calls `update`."""

    @transparent
    def __iter__(self: Any) -> Iterator[Any]:
        counted = None
        with contextlib.closing(original(self)) as items:
            for item in items:
                if not is_compiling():
                    counted = pass_progress.note_bar_item(self, counted)
                yield item

    return __iter__


_PATCHES: tuple[tuple[targets.Target, Callable[[Function], Function]], ...] = (
    (targets.NEW_GROUP, creation.new_group),
    (targets.GET_FUTURE, waits.future_of_work),
    (targets.FUTURE_WAIT, waits.for_future),
    (targets.THREAD_CRASH, _thread_crash),
    (targets.BACKWARD, _backward),
    (targets.DDP_INIT, _ddp_init),
    (targets.DDP_VERIFY, _ddp_verify),
    (targets.DDP_BEFORE_FORWARD, _ddp_forward),
    (targets.JOIN_ENTER, functools.partial(_join, 1)),
    (targets.JOIN_EXIT, functools.partial(_join, -1)),
    (targets.LOADER_LENGTH, _loader_length),
    (targets.NEXT_BATCH, _next_batch),
    (targets.WORKER_LOOP, _worker_loop),
    *silent_patches.PATCHES,
    (targets.FETCH, loaders.marking_fetch),
)
_WHERE_PRESENT: tuple[tuple[targets.Target, Callable[[Any], Any]], ...] = (
    (targets.STREAM_WAIT, waits.for_event),
    (targets.SPLIT_GROUP, creation.split_group),
    (targets.SHRINK, creation.shrink),
    (targets.START_COALESCING, coalescing.start),
    (targets.END_COALESCING, coalescing.end),
    (targets.SCALE_LOSS, _scale_loss),
    (targets.ESTIMATE_TIME, _estimate_time),
    (targets.LENGTHEN_TIMEOUTS, _lengthen_timeouts),
    *((target, WarningsPastWrappers) for target in targets.WARNINGS),
)


def apply() -> Undo:
    """This makes every patch, or none."""
    with contextlib.ExitStack() as undo:
        activity.stack_file = stack_dump.enable()
        undo.callback(stack_dump.disable, activity.stack_file)
        if module := built.load():
            compiled.install(module, undo)
        else:
            undo.callback(dispatcher.register(tap.kernels()))
            undo.callback(dispatcher.register(waits.kernels(), dispatcher.FUNCTIONAL))
            undo.callback(replace(targets.WAIT, waits.for_work))
        undo.callback(dispatcher.register(tap.unknown_kernels()))
        undo.callback(caught.install(_note_caught))
        micro_batches.watch()
        undo.callback(micro_batches.close)
        undo.callback(silent_patches.FOR_FSDP.undo)
        for target, wrap in (*_PATCHES, *controls.patches()):
            undo.callback(replace(target, wrap))
        for target, wrap in _WHERE_PRESENT:
            if hasattr(*target):
                undo.callback(replace(target, wrap))
        undo.callback(targets.before_every_optimizer_step(silent_patches.before_step).remove)
        undo.callback(targets.after_every_optimizer_step(_after_step).remove)
        with contextlib.suppress(ImportError):
            from tqdm.std import tqdm

            undo.callback(replace((tqdm, "update"), _bar_update))
            if inspect.isgeneratorfunction(tqdm.__iter__):
                undo.callback(replace((tqdm, "__iter__"), _bar_iterate))
        return undo.pop_all().close
