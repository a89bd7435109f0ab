"""Launches that cannot work, judged from how each process introduced itself."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from safe_dist._diagnose.phrases import entries, first, have, minority, plural, sides
from safe_dist._model.durations import spell
from safe_dist._model.finding import Diagnosis, Entry
from safe_dist._model.hello import Hello, Presence
from safe_dist._model.ranks import name_ranks, pack, unpack

MISMATCH = "launch-mismatch"
_HOSTS_SHOWN = 8


def _sides(hellos: list[Hello], key: Callable[[Hello], Hashable]) -> list[dict[int, Hello]]:
    return sides(((hello.rank, hello) for hello in hellos), key)


def _disagreement(
    hellos: list[Hello], name: str, value: Callable[[Hello], str], why: str, fix: str
) -> Diagnosis:
    parties = _sides(hellos, value)
    odd, usual = parties[0], parties[-1]
    return Diagnosis(
        MISMATCH,
        minority(parties),
        f"{name_ranks(odd)} {have(list(odd))} {name}={value(first(odd))} where "
        f"{name_ranks(usual)} {have(list(usual))} {name}={value(first(usual))}",
        "",
        entries(parties, lambda r, h: Entry(f"{name_ranks(r)} ({h.host}): {name}={value(h)}")),
        why,
        fix,
    )


def _backends_clash(hellos: list[Hello]) -> bool:
    kinds = [dict(backends) for backends in {hello.backends for hello in hellos}]
    return any(
        not (shared := one.keys() & other.keys()) or any(one[d] != other[d] for d in shared)
        for one in kinds
        for other in kinds
        if one is not other
    )


def conflict(hellos: list[Hello], complete: bool) -> Diagnosis | None:
    if len({hello.world for hello in hellos}) > 1:
        return _disagreement(
            hellos,
            "WORLD_SIZE",
            lambda hello: str(hello.world),
            "likely the machines were launched with different --nnodes or --nproc-per-node",
            "give every process the same WORLD_SIZE: the number of processes in the whole job",
        )
    if twice := [rank for rank, n in Counter(h.rank for h in hellos).items() if n > 1]:
        rivals = [hello for hello in hellos if hello.rank == twice[0]]
        return Diagnosis(
            MISMATCH,
            tuple(sorted(twice)),
            f"{len(rivals)} processes have RANK={twice[0]}",
            "",
            tuple(Entry(f"RANK={h.rank}: {h.host}, pid {h.pid}") for h in rivals[:_HOSTS_SHOWN]),
            "likely two machines have one --node-rank, or RANK was set from LOCAL_RANK",
            f"give each process its own RANK, from 0 to {hellos[0].world - 1}",
        )
    if _backends_clash(hellos):
        return _disagreement(
            hellos,
            "backend",
            lambda hello: hello.backend,
            "likely the backend depends on torch.cuda.is_available(), and one machine has no GPU",
            "pass the same backend to init on every rank",
        )
    return (too_few_gpus(hellos) or loopback(hellos, proven=True)) if complete else None


def too_few_gpus(hellos: list[Hello]) -> Diagnosis | None:
    by_host: dict[str, list[Hello]] = defaultdict(list)
    for hello in hellos:
        by_host[hello.host].append(hello)
    for host, local in by_host.items():
        if any(hello.backend != "nccl" or hello.gpus is None for hello in local):
            continue
        gpus = {uuid for hello in local for uuid in hello.gpus or ()}
        if len(local) <= len(gpus):
            continue
        ranks = tuple(sorted(hello.rank for hello in local))
        fix = (
            f"launch {len(gpus)} on this machine (torchrun --nproc-per-node={len(gpus)}), or make "
            "more GPUs visible through CUDA_VISIBLE_DEVICES or the scheduler"
            if gpus
            else 'use the backend "gloo" on the CPU; or check `nvidia-smi`, CUDA_VISIBLE_DEVICES '
            "and that this torch was built for CUDA"
        )
        return Diagnosis(
            "gpu-conflict",
            ranks,
            f"{host} has {plural(len(local), 'rank')} and {plural(len(gpus), 'visible GPU')}",
            "",
            (Entry(f"{name_ranks(ranks)}: can see {', '.join(sorted(gpus)[:4]) or 'no GPU'}"),),
            "NCCL needs a GPU of its own for every rank",
            fix,
        )
    return None


def loopback(hellos: list[Hello], *, proven: bool) -> Diagnosis | None:
    """One rank on loopback can still dial out; two, on different machines, never meet."""
    local = [hello for hello in hellos if hello.loopback]
    networks = {hello.network for hello in (local if proven else hellos)}
    if not local or len(networks) < 2:
        return None
    return Diagnosis(
        MISMATCH,
        tuple(sorted(hello.rank for hello in local)),
        f"gloo on {name_ranks(h.rank for h in local)} gives its peers a loopback address",
        "",
        _hosts(presence(local)),
        "gloo uses the address that the machine's own name resolves to, unless "
        "GLOO_SOCKET_IFNAME names an interface",
        "set GLOO_SOCKET_IFNAME to the interface that reaches the other machines, such as eth0",
    )


def stray(hello: Hello) -> Diagnosis:
    return Diagnosis(
        MISMATCH,
        (hello.rank,),
        f"the job at this address is complete without this process, which has RANK={hello.rank} "
        f"and WORLD_SIZE={hello.world}",
        why="another process has this RANK, the others have a smaller WORLD_SIZE, or another job "
        "uses this MASTER_PORT",
        fix="check RANK and WORLD_SIZE on every machine, and give each job its own MASTER_PORT",
    )


def presence(hellos: list[Hello]) -> Presence:
    by_host: dict[str, set[int]] = defaultdict(set)
    for hello in hellos:
        by_host[hello.host].add(hello.rank)
    return tuple((host, pack(sorted(ranks))) for host, ranks in by_host.items())


def _hosts(present: Presence) -> tuple[Entry, ...]:
    shown = [Entry(f"{name_ranks(unpack(ranks))}: on {host}") for host, ranks in present]
    hidden = len(shown) - _HOSTS_SHOWN
    return (
        (*shown[:_HOSTS_SHOWN], Entry(f"and {hidden} more hosts")) if hidden > 0 else tuple(shown)
    )


def absent(me: Hello, present: Presence) -> list[int]:
    """Without rank 0, which keeps the list, nothing is known about the others."""
    came = {rank for _, ranks in present for rank in unpack(ranks)}
    return sorted(set(range(me.world)) - came - {me.rank}) if present else [0]


def still_waiting(me: Hello, present: Presence, waited: float) -> str:
    here = "; ".join(entry.heading for entry in _hosts(present or presence([me])))
    return (
        f"long wait: {name_ranks(absent(me, present))} not heard from in {spell(waited)}: not "
        f"started yet, or running without safe_dist. Present are {here}"
    )


def incomplete(me: Hello, present: Presence, waited: float, address: str = "") -> Diagnosis:
    missing = absent(me, present)
    return Diagnosis(
        "rendezvous-incomplete",
        tuple(missing),
        f"{name_ranks(missing)} never came; waited {spell(waited)} for WORLD_SIZE={me.world}",
        address and f"nothing listens at {address}, where rank 0 should serve the store",
        (Entry(f"{name_ranks(missing)}: absent"), *_hosts(present or presence([me]))),
        "likely a process crashed before init or was never launched, WORLD_SIZE is too large, or "
        "MASTER_ADDR or MASTER_PORT differs there",
        "read the absent ranks' own logs, and launch exactly WORLD_SIZE processes with one address",
    )


def cannot_watch(hellos: list[Hello]) -> str | None:
    if len({hello.protocol for hello in hellos}) > 1:
        return "the ranks run releases of safe_dist that cannot talk to each other"
    if len({hello.calls_before for hello in hellos}) > 1:
        return "the ranks attached after different numbers of calls; call install() earlier"
    return None


def differences(hellos: list[Hello]) -> list[str]:
    if len({hello.facts for hello in hellos}) == 1:
        return []
    facts = {hello.rank: dict(hello.facts) for hello in hellos}
    notices = []
    for name in dict(hellos[0].facts):
        parties = sides(((rank, known.get(name, "unknown")) for rank, known in facts.items()), str)
        if len(parties) > 1:
            listed = "; ".join(f"{name_ranks(side)}: {first(side)}" for side in parties[:4])
            notices.append(f"{name} differs between ranks ({listed})")
    return notices
