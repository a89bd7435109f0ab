"""These records let ranks compare their copies of a model, and the samples that they train on.

These tuples are stored by position. Add fields at the end, with a default, and remove none.
"""

from typing import NamedTuple

from safe_dist._model.calls import Site

DRIFT = "replica-drift"
REPEATS = "data-repeats"
STEPS_COMPARED = 5
"""Ranks train on the same data if their inputs agree for so many optimizer steps."""

BYPASSED = "bypassed"
NO_SYNC = "no_sync"
UNREDUCED = "unreduced"


class Check(NamedTuple):
    """A check is a fingerprint of the weights. A heartbeat has only the first three fields."""

    tick: int
    """This counts the model's synced backward passes, and the local steps since the last."""
    moment: int
    """Ranks with the same number were at the same point of the job, with the same tensors."""
    digest: int
    steps: int = 0
    """So many optimizer steps had changed the model."""
    firm: bool = True
    """A difference is a fault. It is not yet one while the script may be doing local SGD."""
    rates: int = 0
    """This is a digest of the learning rates since the last check."""
    latest_rates: tuple[float, ...] = ()
    unsynced: str = ""
    """A step since the last check used this rank's own gradients, for this reason."""
    loaded: Site | None = None
    """Weights were loaded here since the last check."""


class Weights(NamedTuple):
    """One check in full. In a very large model, an entry stands for a run of parameters."""

    names: tuple[str, ...] = ()
    late: tuple[int, ...] = ()
    """These entries are trained, but were frozen or missing when DDP wrapped the model."""
    total: int = 0
    """This counts the parameters."""
    values: tuple[int, ...] = ()


class Replica(NamedTuple):
    """A replica is one rank's copy of parameters that a group should keep equal."""

    model: int
    checks: tuple[Check, ...]
    """The oldest comes first."""
    group: str = ""
    on_mesh: bool = False
    """The parameters are DTensors that a mesh dimension replicates, and not DDP's."""
    site: Site | None = None
    """The optimizer steps here."""
    weights: Weights | None = None
    """Only a rank that was asked for these sends them."""


def weights_key(model: int, rank: int) -> str:
    """A request for details asks for a rank's `Weights` by this key, with the check's moment."""
    return f"weights/{model}/{rank}"


class Samples(NamedTuple):
    """What a rank's model was given. A heartbeat has only the first two fields."""

    group: str
    digest: int
    """Covers the inputs of a few steps."""
    indices: tuple[int, ...] = ()
    """The first that its DataLoader drew, if one was in use."""
    sampler: str = ""
    site: Site | None = None


class Epochs(NamedTuple):
    """A shuffling DistributedSampler gave the same order in several passes of training."""

    passes: int
    indices: tuple[int, ...]
    epoch: int
    was_set: bool
    site: Site
