"""Find the parameters that a group should keep equal, without holding any of them.

Not even a weak reference to a parameter is safe: `torch.utils.swap_tensors` refuses such a tensor.
"""

import weakref
from typing import Any

from safe_dist._model.replicas import BYPASSED, NO_SYNC, UNREDUCED
from safe_dist._rank.torch_api import ddp, tensors

Named = list[tuple[str, Any]]

_MAX_LOCAL_STEPS = 100
"""For this many steps on its own gradients, a script may yet turn out to average its weights."""


def stepped_by(optimizer: Any) -> list[Any]:
    """Return the parameters of all the optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class OnMesh:
    """An optimizer's DTensors that one mesh dimension replicates. See `Wrapped` for the methods."""

    firm = True
    ever_local = False
    synced: bool | None = True
    synced_by_default: bool | None = True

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
    """Return the optimizer's replicated DTensors, by the process group that replicates them."""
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
    """A DDP model's parameters, and whether DDP synced the gradients of each optimizer step."""

    def __init__(self, wrapper: Any, aliases: dict[str, str]) -> None:
        self.wrapper = weakref.ref(wrapper)
        self._aliases = aliases
        named = ddp.replicated_parameters(wrapper)
        self.ids = {id(parameter) for _, parameter in named}
        trained = {id(parameter) for _, parameter in named if parameter.requires_grad}
        self._reduced = self.ids if trained == self.ids else trained
        self._size = sum(parameter.numel() for _, parameter in named if parameter.requires_grad)
        self.synced: bool | None = None
        """Whether the last forward pass syncs its gradients. None if none came since the step."""
        self.synced_by_default: bool | None = None if ddp.shows_its_passes(wrapper) else True
        """The value of `synced` after a step. It is True where no patch sees forward passes."""
        self.ever_local = False
        self._averaged_by_hand = False
        self._local = False
        """Whether the last step used this rank's own gradients, which the script may yet undo."""
        self._unsynced_steps = 0
        """The number of local steps outside `no_sync` since the last synced step."""

    def refresh(self) -> None:
        """Read the parameters' ids again, since a script can put new ones into a wrapped model."""
        if (wrapper := self.wrapper()) is not None:
            ids = {id(parameter) for _, parameter in ddp.replicated_parameters(wrapper)}
            self.ids = self.ids if ids == self.ids else ids

    def parameters(self) -> Named:
        """Return the parameters to compare. One that was never trained may be a rank's buffer."""
        wrapper = self.wrapper()
        return [
            (self._aliases.get(name, name), parameter)
            for name, parameter in (ddp.replicated_parameters(wrapper) if wrapper else ())
            if parameter.requires_grad or id(parameter) in self._reduced
        ]

    def is_late(self, parameter: Any) -> bool:
        """Return whether a parameter was frozen or missing at the wrap, so that DDP ignores it."""
        return id(parameter) not in self._reduced

    @property
    def kept_equal(self) -> bool:
        """Whether DDP is meant to keep the replicas equal."""
        wrapper = self.wrapper()
        return (
            wrapper is not None and not self._averaged_by_hand and ddp.keeps_replicas_equal(wrapper)
        )

    @property
    def firm(self) -> bool:
        """Whether a difference would be a fault now, and not part of local SGD."""
        return not self._local or self._unsynced_steps >= _MAX_LOCAL_STEPS

    def never_reduced(self, steps: int, sent: int) -> bool:
        """Return whether all `steps` were local, and the `sent` elements since averaged nothing."""
        return (
            self._unsynced_steps == steps
            and not self._averaged_by_hand
            and not self._averages(sent)
        )

    def _averages(self, sent: int) -> bool:
        """Return whether `sent` elements are enough to average gradients or weights by hand."""
        return sent >= self._size / 2

    def stepped(self, optimizer: Any, *, reduced: bool, sent: int) -> str:
        """Record a step, and return why it used local gradients, if it did.

        Since the last step, a backward pass has made a call if `reduced`, and the calls outside
        backward passes have held `sent` elements.
        """
        unsynced = {None: BYPASSED, False: NO_SYNC, True: "" if reduced else UNREDUCED}[self.synced]
        if unsynced and (self.synced_by_default or not self._has_gradients(optimizer)):
            return ""
        self._local = bool(unsynced)
        if unsynced:
            self.ever_local = True
            wrapper = self.wrapper()
            # To step inside `no_sync` is the usual way to write local SGD.
            if wrapper is not None and not ddp.will_sync_gradients(wrapper):
                unsynced = NO_SYNC
            else:
                self._unsynced_steps += 1
        else:
            self._unsynced_steps = 0
        self._averaged_by_hand |= self.ever_local and self._averages(sent)
        return unsynced

    def _has_gradients(self, optimizer: Any) -> bool:
        groups = optimizer.param_groups
        return any(id(p) in self.ids and p.grad is not None for g in groups for p in g["params"])
