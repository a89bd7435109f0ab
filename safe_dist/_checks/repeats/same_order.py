"""Word the warning for epochs in one order, which a rank finds and reports by itself."""

from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.replicas import REPEATS, Epochs


def first_indices(indices: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, indices))}, ..."


def same_order(rank: int, epochs: Epochs) -> Diagnosis:
    """Return the warning for a sampler that gave one order in several epochs."""
    stays = f"stays at {epochs.epoch}" if epochs.was_set else "is never set"
    return Diagnosis(
        REPEATS,
        culprits=(),
        summary=f"{epochs.passes} epochs of training{at(epochs.site)} drew their batches in the "
        "same order",
        context="each rank draws the same indices in the same batches every time; the job goes on",
        entries=(
            Entry(
                f"rank {rank}: each began with the indices {first_indices(epochs.indices)}",
                epochs.site.frames + epochs.site.inner,
            ),
        ),
        why=f"a DistributedSampler shuffles by its seed and its epoch, and its epoch {stays}",
        fix="call `sampler.set_epoch(epoch)` at the start of every epoch, before the loop over "
        "the loader",
    )
