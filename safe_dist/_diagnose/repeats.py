"""These rules word the warnings for training that sees the same samples again."""

from safe_dist._diagnose.job import Job
from safe_dist._diagnose.phrases import frames_of
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.replicas import REPEATS, Epochs


def _beginning(indices: tuple[int, ...]) -> str:
    return f"{', '.join(map(str, indices))}, ..."


def same_order(rank: int, epochs: Epochs) -> Diagnosis:
    stays = f"stays at {epochs.epoch}" if epochs.was_set else "is never set"
    return Diagnosis(
        REPEATS,
        culprits=(),
        summary=f"{epochs.passes} epochs of training{at(epochs.site)} drew their batches in the "
        "same order",
        context="each rank sees the same samples in the same batches every time; the job goes on",
        entries=(
            Entry(
                f"rank {rank}: each began with the indices {_beginning(epochs.indices)}",
                frames_of(epochs.site),
            ),
        ),
        why=f"a DistributedSampler shuffles by its seed and its epoch, and its epoch {stays}",
        fix="call `sampler.set_epoch(epoch)` at the start of every epoch, before the loop over "
        "the loader",
    )


def same_samples(job: Job) -> Diagnosis | None:
    """Where only some ranks of a group agree, they may be parts of one model-parallel replica."""
    for group in job.groups.values():
        found = [job.ranks[rank].samples for rank in group.states]
        own = [samples for samples in found if samples and samples.group == group.name]
        if len(own) != len(group.shown) or len(group.members) < 2:
            continue
        if len({samples.digest for samples in own}) > 1:
            continue
        example = max(own, key=lambda samples: len(samples.indices))
        ranks = name_ranks(group.members)
        if example.sampler == "DistributedSampler":
            why = "their DistributedSamplers were all given the same `rank`, or `num_replicas=1`"
            fix = "give each DistributedSampler its rank's own place in the group, and the size"
        else:
            why = f"the loader's {example.sampler} does not divide the dataset among the ranks"
            fix = (
                "give the DataLoader `sampler=DistributedSampler(dataset)`, and call "
                "`sampler.set_epoch(epoch)` at the start of every epoch"
            )
        return Diagnosis(
            REPEATS,
            culprits=(),
            summary=f"{ranks} train on the same samples{at(example.site)}",
            context=f"they average {len(group.members)} gradients of one batch on {group}; "
            "the job goes on",
            entries=(
                Entry(
                    f"{ranks}: each began with the indices {_beginning(example.indices)}",
                    frames_of(example.site),
                ),
            ),
            why=why,
            fix=fix,
        )
    return None
