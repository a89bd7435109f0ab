"""These patches feed the checks for `replica-drift` and `data-repeats`."""

import sys
from typing import Any

from torch.compiler import is_compiling, is_dynamo_compiling

from safe_dist._faults import swallow, tolerate
from safe_dist._model.replicas import DRIFT, REPEATS
from safe_dist._rank.patches.patching import Function, LatePatches
from safe_dist._rank.torch_api import fsdp, samplers, targets
from safe_dist._rank.torch_api.dynamo import transparent, uncompiled
from safe_dist._rank.trace.activity import this_thread
from safe_dist._rank.trace.recorder import Current, Recorder


def _checks_weights(recorder: Recorder) -> bool:
    return not (recorder.replicas.reported or DRIFT in recorder.settings.ignore)


def _checks_samples(recorder: Recorder) -> bool:
    return not (recorder.samples.reported or REPEATS in recorder.settings.ignore)


@uncompiled
def wrapped(recorder: Recorder, wrapper: Any) -> None:
    if _checks_weights(recorder):
        caller = sys._getframe(2)
        recorder.guarded(lambda: recorder.replicas.wrapped(wrapper, caller))
    if _checks_samples(recorder):
        recorder.guarded(lambda: recorder.samples.wrapped(wrapper))


@uncompiled
def forward(recorder: Recorder, wrapper: Any, inputs: Any) -> None:
    recorder.replicas.forward(wrapper)
    if recorder.samples.window and _checks_samples(recorder) and not this_thread.guard:
        with tolerate("looking at a model's inputs", Exception):
            recorder.samples.forward(wrapper.process_group, inputs, sys._getframe(2))


@uncompiled
def _given_to_fsdp(state: Any, inputs: Any) -> None:
    if (recorder := Current.recorder) and recorder.samples.window and _checks_samples(recorder):
        with tolerate("looking at a model's inputs", Exception):
            if (group := fsdp.data_parallel_group(state)) is not None:
                recorder.samples.forward(group, inputs, sys._getframe(2))


def _fsdp_inputs(original: Function) -> Function:
    @transparent
    def take_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(self, *args, **kwargs)
        if not is_compiling():
            _given_to_fsdp(self, inputs)
        return inputs

    return take_inputs


FOR_FSDP = LatePatches(lambda: dict.fromkeys(fsdp.input_hooks(), _fsdp_inputs))


@uncompiled
def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_dynamo_compiling() or (recorder := Current.recorder) is None:
        return
    if id(optimizer) in recorder.replicas.resting or is_compiling() or this_thread.guard:
        return
    if _checks_weights(recorder):
        closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
        try:
            recorder.replicas.before_step(optimizer, sys._getframe(1), closure=closure)
        except Exception as error:
            recorder.own_fault(error)


@uncompiled
def after_step(recorder: Recorder, optimizer: Any) -> None:
    try:
        recorder.replicas.after_step(optimizer)
        if _checks_samples(recorder):
            if recorder.samples.window:
                FOR_FSDP.apply()
            recorder.samples.epochs.stepped(optimizer)
            recorder.samples.stepped(recorder.descriptions.values())
    except Exception as error:
        recorder.own_fault(error)


def _load_state_dict(original: Function) -> Function:
    @transparent
    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not is_compiling() and (recorder := Current.recorder) and _checks_weights(recorder):
            frame = sys._getframe(1)
            recorder.guarded(lambda: recorder.replicas.loaded(self, frame))
        return result

    return load_state_dict


@uncompiled
def _drawn(batches: Any, index: Any) -> None:
    if (recorder := Current.recorder) and _checks_samples(recorder) and not this_thread.guard:
        try:
            epochs = recorder.samples.epochs.drawn(batches, index, sys._getframe(2))
        except Exception as error:
            # A sampler can give anything, and this pass is merely one that cannot be judged.
            swallow("looking at a loader", error)
            return
        if epochs:
            recorder.samples.reported = True
            recorder.hooks.repeated(epochs)


def _next_index(original: Function) -> Function:
    @transparent
    def next_index(self: Any) -> Any:
        if is_dynamo_compiling() or (recorder := Current.recorder) is None:
            return original(self)
        try:
            index = original(self)
        except StopIteration:
            _drawn(self, None)
            raise
        run = recorder.samples.epochs.decided
        if not (run and run.batches() is self and run.source == samplers.pass_of(self)):
            _drawn(self, index)
        return index

    return next_index


def _shuffle(original: Function) -> Function:
    @transparent
    def __iter__(self: Any) -> Any:
        indices = original(self)
        if not is_compiling() and (recorder := Current.recorder) and _checks_samples(recorder):
            recorder.guarded(lambda: recorder.samples.epochs.shuffled(self))
        return indices

    return __iter__


def _set_epoch(original: Function) -> Function:
    @transparent
    def set_epoch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (recorder := Current.recorder):
            recorder.samples.epochs.epoch_set(self)
        return original(self, *args, **kwargs)

    return set_epoch


PATCHES = (
    (targets.LOAD_STATE_DICT, _load_state_dict),
    (targets.NEXT_INDEX, _next_index),
    (targets.SHUFFLE, _shuffle),
    (targets.SET_EPOCH, _set_epoch),
)
