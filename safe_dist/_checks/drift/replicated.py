"""These classes know which parameters a group should keep equal, and hold none of them.

Not even a weak reference to a parameter is safe: `torch.utils.swap_tensors` refuses such a tensor.
"""

import weakref
from typing import Any

from safe_dist._model.replicas import BYPASSED, NO_SYNC, UNREDUCED
from safe_dist._rank.torch_api import ddp, tensors

Named = list[tuple[str, Any]]

PATIENCE = 100
"""For so many steps on its own gradients, a script may yet turn out to average its weights."""


def stepped_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class OnMesh:
    """These are an optimizer's DTensors that one dimension of their mesh replicates."""

    firm = True
    ever_local = False
    synced: bool | None = True
    until_a_pass: bool | None = True

    def __init__(self, optimizer: Any, names: dict[int, str]) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._names = names

    def parameters(self) -> Named:
        optimizer = self._optimizer()
        stepped = stepped_by(optimizer) if optimizer else []
        return [(self._names[id(p)], p) for p in stepped if id(p) in self._names]

    def is_late(self, parameter: Any) -> bool:
        return False

    @property
    def kept_equal(self) -> bool:
        return True

    def stepped(self, optimizer: Any, *, reduced: bool, sent: int) -> str:
        return ""


def on_meshes(optimizer: Any) -> dict[Any, OnMesh]:
    """The keys are process groups."""
    groups: dict[Any, dict[int, str]] = {}
    names: dict[int, str] | None = None
    given = [name for group in optimizer.param_groups for name in group.get("param_names", ())]
    for index, parameter in enumerate(stepped_by(optimizer)):
        for group in tensors.replicating_groups(parameter):
            names = tensors.sharded_names() if names is None else names
            name = given[index] if index < len(given) else names.get(id(parameter))
            unnamed = f"the optimizer's parameter {index} of shape {list(parameter.shape)}"
            groups.setdefault(group, {})[id(parameter)] = name or unnamed
    return {group: OnMesh(optimizer, own) for group, own in groups.items()}


class Wrapped:
    """These are a DDP model's parameters, and what DDP had to do with each optimizer step."""

    def __init__(self, wrapper: Any, aliases: dict[str, str]) -> None:
        self.wrapper = weakref.ref(wrapper)
        self._aliases = aliases
        named = ddp.replicated_parameters(wrapper)
        self.ids = {id(parameter) for _, parameter in named}
        trained = {id(parameter) for _, parameter in named if parameter.requires_grad}
        self._reduced = self.ids if trained == self.ids else trained
        self._size = sum(parameter.numel() for _, parameter in named if parameter.requires_grad)
        self.synced: bool | None = None
        """The last forward pass syncs its gradients. It is None if none came since the step."""
        self.until_a_pass: bool | None = None if ddp.shows_its_passes(wrapper) else True
        self.ever_local = False
        self._by_hand = False
        self._local = False
        """The last step used this rank's own gradients, and the script may yet undo it."""
        self._unexcused = 0
        """So many steps since the last synced one were local, and outside `no_sync`."""

    def refresh(self) -> None:
        """A script can put new parameters into a wrapped model."""
        if (wrapper := self.wrapper()) is not None:
            ids = {id(parameter) for _, parameter in ddp.replicated_parameters(wrapper)}
            self.ids = self.ids if ids == self.ids else ids

    def parameters(self) -> Named:
        """A parameter that was never trained may serve as a buffer, which is each rank's own."""
        wrapper = self.wrapper()
        return [
            (self._aliases.get(name, name), parameter)
            for name, parameter in (ddp.replicated_parameters(wrapper) if wrapper else ())
            if parameter.requires_grad or id(parameter) in self._reduced
        ]

    def is_late(self, parameter: Any) -> bool:
        return id(parameter) not in self._reduced

    @property
    def kept_equal(self) -> bool:
        wrapper = self.wrapper()
        return wrapper is not None and not self._by_hand and ddp.keeps_replicas_equal(wrapper)

    @property
    def firm(self) -> bool:
        return not self._local or self._unexcused >= PATIENCE

    def never_reduced(self, steps: int, sent: int) -> bool:
        """This tells whether all its steps were local, and `sent` since then averaged nothing."""
        return self._unexcused == steps and not self._by_hand and not self._averages(sent)

    def _averages(self, sent: int) -> bool:
        """A script that averages gradients or weights by itself sends about a model's worth."""
        return sent >= self._size / 2

    def stepped(self, optimizer: Any, *, reduced: bool, sent: int) -> str:
        """This returns why the step used local gradients, if it did.

        Since the last step, a backward pass has made a call if `reduced`, and the calls outside
        backward passes have held `sent` elements.
        """
        unsynced = {None: BYPASSED, False: NO_SYNC, True: "" if reduced else UNREDUCED}[self.synced]
        if unsynced and (self.until_a_pass or not self._has_gradients(optimizer)):
            return ""
        self._local = bool(unsynced)
        if unsynced:
            self.ever_local = True
            wrapper = self.wrapper()
            # To step inside `no_sync` is the usual way to write local SGD.
            if wrapper is not None and not ddp.will_sync_gradients(wrapper):
                unsynced = NO_SYNC
            else:
                self._unexcused += 1
        else:
            self._unexcused = 0
        self._by_hand |= self.ever_local and self._averages(sent)
        return unsynced

    def _has_gradients(self, optimizer: Any) -> bool:
        groups = optimizer.param_groups
        return any(id(p) in self.ids and p.grad is not None for g in groups for p in g["params"])
