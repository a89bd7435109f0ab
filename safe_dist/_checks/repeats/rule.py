"""Find ranks that train on the same samples."""

from collections.abc import Sequence

from safe_dist._checks.repeats.same_order import first_indices
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.rule import Evidence, Rule
from safe_dist._diagnose.wording.phrases import frames_of
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.ranks import name_ranks
from safe_dist._model.replicas import REPEATS, STEPS_COMPARED
from safe_dist._model.snapshot import Snapshot


def _cause(sampler: str) -> tuple[str, str]:
    """Return the reason and the fix. `sampler` is the class that gave every rank one order."""
    if not sampler:
        return (
            "whatever makes the batches gives every rank the same ones",
            "give each rank its own share, such as `rows[rank::world_size]`, and add the rank to "
            "the seed of whatever draws samples at random",
        )
    if sampler == "DistributedSampler":
        return (
            "their DistributedSamplers were all given the same `rank`, or `num_replicas=1`",
            "give each DistributedSampler its rank's own place in the group, and the size",
        )
    return (
        f"the loader's {sampler} does not divide the dataset among the ranks",
        "give the DataLoader `sampler=DistributedSampler(dataset)`, and call "
        "`sampler.set_epoch(epoch)` at the start of every epoch",
    )


def same_samples(job: Job) -> Diagnosis | None:
    """Report a group whose ranks all got the same inputs.

    Where only some of them did, those may be the parts of one model-parallel replica.
    """
    for group in job.groups.values():
        found = [job.ranks[rank].samples for rank in group.states]
        own = [samples for samples in found if samples and samples.group == group.name]
        if len(own) != len(group.members) or len(group.members) < 2:
            continue
        if len({samples.digest for samples in own}) > 1:
            continue
        example = max(own, key=lambda samples: samples.site is not None)
        ranks = name_ranks(group.members)
        drawn_alike = bool(example.indices) and len({samples.indices for samples in own}) == 1
        why, fix = _cause(example.sampler if drawn_alike else "")
        indices = f", from the indices {first_indices(example.indices)}" if drawn_alike else ""
        return Diagnosis(
            REPEATS,
            culprits=(),
            summary=f"{ranks} train on the same samples{at(example.site)}",
            context=f"unless the model or the loss takes each rank's share, {group} averages "
            f"{len(group.members)} gradients of one batch; the job goes on",
            entries=(
                Entry(
                    f"{ranks}: the model got the same inputs for {STEPS_COMPARED} steps{indices}",
                    frames_of(example.site),
                ),
            ),
            why=why,
            fix=fix,
        )
    return None


def _same_as_a_peer(own: Snapshot, peers: Sequence[Snapshot], _: object) -> bool:
    """Return whether a ring peer has this rank's digest of inputs, on the same group."""
    samples = own.samples and own.samples[:2]
    return any(peer.samples and peer.samples[:2] == samples for peer in peers)


def _may_yet_agree(snapshots: Sequence[Snapshot]) -> bool:
    """Return whether a rank that still runs may yet publish the digest that another has."""
    return any(s.samples for s in snapshots) and not all(s.gone for s in snapshots)


RULE = Rule(
    Evidence.JOURNAL,
    lambda assessment: same_samples(assessment.job),
    suspicious=_same_as_a_peer,
    delays_exit=_may_yet_agree,
)
