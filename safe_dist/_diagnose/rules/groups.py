"""Find groups that the ranks did not set up alike."""

from collections import defaultdict

from safe_dist._diagnose.job import Group, Job
from safe_dist._diagnose.wording.phrases import entries, frames_of, who
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.ranks import list_ranks, name_ranks
from safe_dist._model.vote import minority, sides

CREATION_WHY = (
    "torch numbers groups in the order of their creation, so every rank must make every "
    "new_group call, with the same ranks, even for groups that it is not in"
)
CREATION_FIX = (
    "call new_group for every group on every rank, in one order, and keep the one that you need; "
    "or pass use_local_synchronization=True"
)


def _in_use(group: Group) -> bool:
    """Return whether a group has several members and has connected. Any other harms nobody."""
    return len(group.members) > 1 and any(state.connected for state in group.states.values())


def group_mismatch(job: Job) -> Diagnosis | None:
    """Report ranks that gave one number to groups with different members, if any."""
    by_number: dict[int, list[Group]] = defaultdict(list)
    for group in job.groups.values():
        if group.name.isdecimal():
            by_number[int(group.name)].append(group)
    for number, versions in sorted(by_number.items()):
        used = [group for group in versions if _in_use(group)]
        elsewhere = [
            rank
            for group in used
            for rank in group.members
            if rank not in group.states and rank in job.ranks
            if job.ranks[rank].groups_made > number
            if any(waiter.need.group is group for waiter in job.waiters)
        ]
        if len(used) > 1 or elsewhere:
            return _report(job, number, versions, elsewhere)
    return None


def _report(job: Job, number: int, versions: list[Group], elsewhere: list[int]) -> Diagnosis:
    """Report the versions of group `number`. The ranks `elsewhere` made an unknown one."""
    made: dict[int, Group | None] = dict.fromkeys(elsewhere)
    made.update({rank: group for group in versions for rank in group.states})
    parties = sides(made.items(), id)

    def listed(group: Group | None) -> str:
        """Return a phrase for a group's members."""
        return f"a group of ranks {list_ranks(group.members)}" if group else "a different group"

    def entry(ranks: list[int], group: Group | None) -> Entry:
        """Return the report entry for ranks that created the same group."""
        site = group.states[ranks[0]].created if group else None
        return Entry(f"{who(job, ranks)}: new_group made {listed(group)}", frames_of(site))

    one = parties[0]
    other = parties[-1]
    return Diagnosis(
        "group-mismatch",
        culprits=minority(parties),
        summary=f"{name_ranks(one)} created {listed(one[min(one)])} where {name_ranks(other)} "
        f"created {listed(other[min(other)])}",
        context=f"new_group call #{number} on each of these ranks",
        entries=entries(parties, entry),
        why=CREATION_WHY,
        fix=CREATION_FIX,
        groups=(str(number),),
    )


def gpu_conflict(job: Job) -> Diagnosis | None:
    """Report ranks that share a GPU in a group with an unfinished call, if any."""
    for group in dict.fromkeys(waiter.need.group for waiter in job.waiters):
        states = ((rank, state) for rank, state in group.states.items() if state.gpu)
        users = sides(states, lambda state: (state.gpu_host, state.gpu))
        if not users or len(users[-1]) < 2:
            continue
        ranks = sorted(users[-1])
        call = next(w.wait.record for w in job.waiters if w.need.group is group)
        return Diagnosis(
            "gpu-conflict",
            culprits=tuple(sorted(rank for side in users if len(side) > 1 for rank in side)),
            summary=f"{name_ranks(ranks)} use the same GPU, and NCCL needs one for each rank",
            context=f"{users[-1][ranks[0]].gpu} on {job.ranks[ranks[0]].host}, in {group}",
            entries=(Entry(f"{name_ranks(ranks)}: {call.operation.name}", frames_of(call.site)),),
            why="likely the script never chooses a device, so every rank uses the first",
            fix='call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before using the GPU',
            groups=(group.name,),
        )
    return None
