"""`rescue`, for a training loop that the script writes itself."""

import contextlib
import logging
import os
import pickle
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safe_dist import _log
from safe_dist._rank.guards.sections import section
from safe_dist._rank.rescue import checkpoint, loaders, ranks, resume, rng
from safe_dist._rank.rescue.records import Own
from safe_dist._rank.rescue.rescuer import Point, Rescuer
from safe_dist._rank.rescue.resume import Resumption
from safe_dist._rank.rescue.window import Window


class Place(NamedTuple):
    """Where the script's loops stand at a boundary."""

    loop: int
    """Goes up where a loop over `epochs` begins, and where it ends."""
    epoch: int
    passes: int
    """The passes over `batches` that this epoch has already made."""
    batch: int
    length: int | None


class _LoopRescuer(Rescuer):
    """Saves and loads the objects itself, and replays a step that was cut short after its update.

    The replay runs the script's whole step, and hides the gradients from the optimizer, so that
    all that follows the update happens as it would have: a scheduler's step, or a validation.
    """

    _replays_steps = True

    def __init__(self, folder: str | os.PathLike[str], objects: dict[str, Any]) -> None:
        super().__init__(folder, self._write_objects, **objects)
        self.pending: Resumption | None = None
        """The rescue that was loaded, until the loops have come to its place."""
        self._replayed: Resumption | None = None
        self._hidden: list[tuple[Any, Any]] = []
        self._as_given: tuple[dict[str, bytes], bytes] = {}, b""
        self._as_loaded: object = None
        self._scales: list[float] = []
        self._unconfirmed: Window | None = None

    def _write_objects(self, point: Point) -> Path:
        return checkpoint.write(self.objects, self._stem(point.manifest), point)

    def start(self) -> None:
        self._prepare()
        self._load()
        self._follow()

    def _load(self) -> None:
        began = time.monotonic()
        with section("loading a rescue"):
            self.pending = found = resume.find(self.root, self._earlier, self.objects)
            if found is None:
                return
            self._as_given = self.objects.small_state(), rng.capture()
            try:
                checkpoint.load(self.objects, found.weights)
                self._load_small_state(found)
            except (RuntimeError, ValueError, LookupError, pickle.UnpicklingError) as error:
                raise resume.unusable(found.weights.parent, str(error).rstrip(". \n")) from error
            self.objects.scan()
            self._as_loaded = self.objects.read()
        if self.rank == 0:
            step, took = found.replay.record.step, time.monotonic() - began
            _log.say(
                f"resuming at step {step:,}, loaded in {took:.1f}s: {found.weights}", logging.INFO
            )
        self._mention_lost(found.lost)
        self._remove_attempts(before=found.attempt)

    def _load_small_state(self, found: Resumption) -> None:
        record = found.own or found.replay.record
        self.objects.load_small_state(record.small or {})
        self.objects.load_buffers(record.own.buffers)

    def before_loops(self) -> None:
        """Decide again if the script has set the weights since, as from its own checkpoint."""
        loaded, self._as_loaded = self._as_loaded, None
        if loaded is not None and ranks.agree(self.objects.read() != loaded, any):
            self._load()
            self._as_loaded = None

    def abandon(self) -> None:
        """Give the script its own small state back, as its loops have passed over the place."""
        self.pending = None
        small, random = self._as_given
        self.objects.load_small_state(small)
        rng.restore(random)
        if self.rank == 0:
            _log.say("the script has skipped the rescue's place, so only the weights are resumed")

    def begin(
        self, loader: Iterable[Any], step: int, place: Place, epoch_rng: bytes
    ) -> Iterator[Any]:
        """Begin a pass, or take up the one that was interrupted if `place` is the rescue's."""
        found, self.pending, self._unconfirmed = self.pending, None, None
        if found is None:
            begun = self._begin_pass(loader)
            begun.begin(epoch_rng)
            self.reach(step, place)
            return begun.batches()
        # The code at the top of the epoch has run a second time, and may have stepped a scheduler.
        self._load_small_state(found)
        begun = self._begin_pass(loader)
        begun.take_up(found.own, found.replay.record, epoch_rng)
        self._replayed = found if found.replay.updates else None
        self._late = tuple({*found.replay.record.late, *(found.own.late if found.own else ())})
        self._boundary(step, place, found.own.own if found.own else None)
        return begun.batches(place.batch, found.own.own.rng if found.own and place.batch else b"")

    def reach(self, step: int, place: Place) -> None:
        """Mark a boundary before the next fetch, unless gradients are being accumulated.

        The end of a pass is no boundary: a loop that is resumed with no batch left would leave the
        script's variables unset. Where the length is unknown, only the fetch shows which it is.
        """
        if place.batch and place.batch == place.length:
            return
        # A scaler that finds an overflow drops the gradients without any update.
        scales = zip(self.objects.scalers, self._scales, strict=False)
        if self._window is None or self.stepped or any(s.get_scale() < was for s, was in scales):
            self.undo_replayed_changes()
            with self._lock:
                last = self._window
                self._boundary(step, place)
                self._window, self._unconfirmed = last, self._window
        if place.length is not None or not place.batch:
            self.confirm_boundary()

    def confirm_boundary(self) -> None:
        """Let the boundary that was reached last count, and stop there after a SIGTERM."""
        with self._lock:
            if self._unconfirmed:
                self._window, self._unconfirmed, self._replayed = self._unconfirmed, None, None
        self.stop_if_terminated()

    def _boundary(self, step: int, place: Place, resumed: Own | None = None) -> None:
        self._mark(step, None, resumed, place=tuple(place), opens_pass=not place.batch)
        self._scales = [scaler.get_scale() for scaler in self.objects.scalers]

    def undo_replayed_changes(self) -> None:
        """Reload what the replay has changed a second time, such as a moving average."""
        if (found := self._replayed) and found.replay.changed:
            buffers = self.objects.buffers()
            checkpoint.load(self.objects, found.weights, found.replay.changed)
            self.objects.load_buffers(buffers)

    def before_backward(self) -> None:
        # The replayed forward pass ran on later weights, and left other statistics.
        if self._replayed and (record := self._replayed.backwards.get(self._backwards + 1)):
            self.objects.load_buffers(record.own.buffers)
        super().before_backward()

    def before_update(self, optimizer: Any) -> None:
        super().before_update(optimizer)
        if self._replayed and self._updates < self._replayed.replay.updates:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    self._hidden.append((parameter, parameter.grad))
                    parameter.grad = None

    def after_update(self, optimizer: Any) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient
        super().after_update(optimizer)

    def _refusal(self, window: Window) -> str:
        if self._replayed:
            return "the rescue that it resumed from is still the latest"
        return super()._refusal(window)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Run:
    """The loops of one `rescue` block, which begin where the last attempt stopped."""

    def __init__(self, rescuer: _LoopRescuer) -> None:
        self._rescuer = rescuer
        self._loop = self._epoch = self._passes = 0
        self._epoch_rng = b""
        self._newest_pass: object = None
        self.step = self._resumed_step()
        """The number of batches since training began."""

    def _resumed_step(self) -> int:
        return self._rescuer.pending.replay.record.step if self._rescuer.pending else 0

    def _target(self) -> Place | None:
        """Return the place to resume at, until the loops have reached it."""
        if self._rescuer.pending:
            self._rescuer.before_loops()
            self.step = self._resumed_step()
        found = self._rescuer.pending
        return Place(*found.replay.record.place) if found else None

    def epochs(self, *bounds: int) -> Iterator[int]:
        """Yield `range(*bounds)`, from the epoch in which the last attempt stopped."""
        return self._epochs(range(*bounds))

    def _epochs(self, numbers: range) -> Iterator[int]:
        self._loop += 1
        try:
            if (target := self._target()) and target.loop >= self._loop:
                first = target.epoch if target.loop == self._loop else numbers.stop
                numbers = range(first, numbers.stop, numbers.step)
            for epoch in numbers:
                self._epoch, self._passes = epoch, 0
                if (found := self._rescuer.pending) and found.own:
                    rng.restore(loaders.epoch_rng(found.own))
                self._epoch_rng = rng.capture()
                yield epoch
                if target and self._rescuer.pending:
                    self._skip_over(target)
            self._rescuer.undo_replayed_changes()
        finally:
            self._loop += 1
            self._epoch = self._passes = 0

    def _skip_over(self, target: Place) -> None:
        self._rescuer.abandon()
        self.step += (target.length or target.batch) - target.batch

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Yield a loader's batches, from the one at which the last attempt stopped."""
        place = Place(self._loop, self._epoch, self._passes, 0, _length(loader))
        self._passes += 1
        if target := self._target():
            if place[:3] < target[:3]:
                return
            if place[:3] > target[:3]:
                self._skip_over(target)
            elif place.length != target.length and self._rescuer.pending:
                lengths = (
                    f"its loader had {target.length} batches, and this job's has {place.length}"
                )
                raise resume.unusable(self._rescuer.pending.weights.parent, lengths)
            else:
                place = target
        self._newest_pass = this_pass = object()
        for batch in self._rescuer.begin(loader, self.step, place, self._epoch_rng):
            self._rescuer.confirm_boundary()
            yield batch
            del batch
            if self._newest_pass is not this_pass:
                raise RuntimeError(
                    "safe-dist: run.batches is in use for two loaders at once. Use it for the "
                    "training's loop alone, as in run.batches(zip(first, second))"
                )
            self.step += 1
            place = place._replace(batch=place.batch + 1)
            self._rescuer.reach(self.step, place)
        self._rescuer.undo_replayed_changes()


@contextlib.contextmanager
def rescue(folder: str | os.PathLike[str], /, **objects: Any) -> Iterator[Run]:
    """Save the last finished step in `folder` if the block fails, and resume from it next time.

    The keywords are any objects with `state_dict` and `load_state_dict`: the model, the optimizer,
    a scheduler, a `GradScaler`. Every rank must enter the block, and loop over `run.epochs` and
    `run.batches`. When all have left it without an exception, the rescue is removed.
    """
    rescuer = _LoopRescuer(folder, objects)
    try:
        rescuer.start()
        try:
            yield Run(rescuer)
        except BaseException:
            rescuer.save()
            raise
        rescuer.finish()
    finally:
        rescuer.close()
