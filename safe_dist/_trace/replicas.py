"""This module follows the models that the ranks should keep equal."""

import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from safe_dist._compat import ddp
from safe_dist._compat.dynamo import uncompiled
from safe_dist._model.calls import Site
from safe_dist._model.snapshot import DRIFT_STEPS
from safe_dist._trace.sites import Sites
from safe_dist._trace.training import TrainingLog


class _Replica:
    """This notes what happened to a DDP model's parameters since they last went through DDP."""

    def __init__(self, wrapper: Any, volume: int) -> None:
        self.wrapper = weakref.ref(wrapper)
        trained = [(n, p) for n, p in wrapper.module.named_parameters() if p.requires_grad]
        ignored = ddp.ignored_names(wrapper)
        self.names: dict[int, str] = {id(p): name for name, p in trained if name not in ignored}
        self.size = sum(p.numel() for _, p in trained)
        self.steps = 0
        self.volume = volume
        self.backward = -1
        self.owns: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def stepped(self, optimizer: Any) -> str | None:
        """This names a parameter of this model that the optimizer has just changed."""
        if self.owns.get(optimizer, True):
            own = (p for g in optimizer.param_groups for p in g["params"] if id(p) in self.names)
            self.owns[optimizer] = False
            for parameter in own:
                self.owns[optimizer] = True
                if parameter.grad is not None:
                    return self.names[id(parameter)]
        return None


class Replicas:
    """The script's threads use this."""

    def __init__(self, sites: Sites, training: TrainingLog) -> None:
        self._sites = sites
        self._training = training
        self._replicas: dict[int, _Replica] = {}

    def wrapped(self, wrapper: Any) -> None:
        if wrapper.process_group.size() > 1:
            self._replicas[id(wrapper)] = _Replica(wrapper, self._training.volume)

    @uncompiled
    def forward(self, wrapper: Any) -> None:
        if replica := self._replicas.get(id(wrapper)):
            replica.steps = 0

    @uncompiled
    def step(self, optimizer: Any, frame: FrameType, drifted: Callable[[str, Site], None]) -> None:
        training = self._training
        for key, replica in list(self._replicas.items()):
            if (wrapper := replica.wrapper()) is None:
                del self._replicas[key]
                continue
            # With an optimizer for each parameter, one backward pass is followed by many steps.
            if (
                replica.backward == training.backwards
                or (name := replica.stepped(optimizer)) is None
            ):
                continue
            replica.backward = training.backwards
            # A script that averages gradients or weights by itself sends about a model's worth.
            by_hand = training.volume - replica.volume >= replica.size / 2
            replica.volume = training.volume
            excused = by_hand or not ddp.will_sync_gradients(wrapper) or training.joins > 0
            replica.steps = 0 if excused else replica.steps + 1
            if replica.steps == DRIFT_STEPS:
                drifted(name, self._sites.find(frame).site)
