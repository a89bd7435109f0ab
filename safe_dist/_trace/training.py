"""What the training loop has done is the evidence for a report's reasons."""

import weakref
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

import torch

from safe_dist._compat import ddp
from safe_dist._compat.dynamo import uncompiled
from safe_dist._model.snapshot import Forward, Training
from safe_dist._trace.activity import activity
from safe_dist._trace.sites import Sites


class _Awaiting(NamedTuple):
    wrapper: weakref.ref[Any]
    forward: Forward


class TrainingLog:
    """The script's threads write this, and the watchdog reads copies through `state`."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self.steps = self.forwards = self.wraps = self.evaluations = self.backwards = 0
        self.joins = 0
        self.unusual = self.in_forward = False
        """Either asks for a note in the journal before the next call, which may abort the rank."""
        self.volume = 0
        """This counts the elements in all calls so far."""
        self._batches_before = activity.batches
        self._noted_unfinished = False
        self._last_forward: Forward | None = None
        self._last_evaluation: Forward | None = None
        self._unanswered: deque[Forward] = deque(maxlen=8)
        self._awaiting: dict[int, _Awaiting] = {}
        self._unfinished: dict[int, tuple[weakref.ref[Any], tuple[str, ...]]] = {}

    @uncompiled
    def forward(self, wrapper: Any, frame: FrameType | None) -> None:
        site = self._sites.find(frame).site
        if not torch.is_grad_enabled():
            self.evaluations += 1
            self.unusual = True
            self._last_evaluation = Forward(self.forwards, site, self.steps)
            return
        self.forwards += 1
        self._last_forward = Forward(self.forwards, site, self.steps)
        if earlier := self._awaiting.pop(id(wrapper), None):
            self._unanswered.append(earlier.forward)
            self.unusual = True

    @uncompiled
    def forward_synced(self, wrapper: Any) -> None:
        """DDP has made its own calls at the start of the pass, so a backward pass is now due."""
        if torch.is_grad_enabled() and ddp.will_sync_gradients(wrapper) and self._last_forward:
            self._awaiting[id(wrapper)] = _Awaiting(weakref.ref(wrapper), self._last_forward)
            self.in_forward = True

    def backward_began(self) -> None:
        self.unusual |= bool(self._awaiting) and not self.in_forward
        self.in_forward = False
        awaiting = self._awaiting
        self._awaiting = {}
        self._unfinished.update({key: (ref, ()) for key, (ref, _) in awaiting.items()})

    @uncompiled
    def backward_ended(self) -> None:
        for key, (ref, _) in list(self._unfinished.items()):
            wrapper = ref()
            if wrapper is not None and (names := ddp.parameters_without_gradient(wrapper)):
                self._unfinished[key] = ref, names
                self.unusual = True
            else:
                self._unfinished.pop(key, None)
                self.unusual |= self._noted_unfinished

    def note(self) -> Training:
        self.unusual = self.in_forward = False
        state = self.state()
        self._noted_unfinished = bool(state.without_gradient)
        return state

    def state(self) -> Training:
        waiting = [forward for _, forward in list(self._awaiting.values())]
        return Training(
            steps=self.steps,
            batches=activity.batches - self._batches_before,
            forwards=self.forwards,
            wraps=self.wraps,
            evaluations=self.evaluations,
            last_evaluation=self._last_evaluation,
            unanswered=(*self._unanswered.copy(), *waiting),
            without_gradient=tuple(
                n for _, names in list(self._unfinished.values()) for n in names
            ),
            last_forward=self._last_forward,
        )
