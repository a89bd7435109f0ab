"""This module words the warning for replicas that train apart with no gradient sync."""

from safe_dist._diagnose.phrases import frames_of
from safe_dist._model.calls import Site
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.places import at
from safe_dist._model.snapshot import DRIFT_STEPS


def replica_drift(rank: int, parameter: str, site: Site) -> Diagnosis:
    return Diagnosis(
        "replica-drift",
        culprits=(),
        summary=f"{DRIFT_STEPS} optimizer steps{at(site)} changed {parameter} with no gradient "
        "sync",
        context="each rank is training its own copy of the model; the job goes on",
        entries=(Entry(f"rank {rank}: optimizer step", frames_of(site)),),
        why="the model is wrapped in DistributedDataParallel, but no forward pass went through the "
        "wrapper: likely the script calls model.module, or the model from before the wrap",
        fix="call the wrapper itself in the training loop, and move any custom step into forward",
    )
