"""Diagnose failures to form the job: devices, ports and the rendezvous."""

from safe_dist._model.ranks import name_ranks

from ..frames import INIT
from ..phrases import operation
from ..reading import Reading
from .case import ALL_LOGS, RERUN, Case, first_place, name_processes, ranks_of, where
from .nccl_faults import named_fault

_ONE_GPU_EACH = [
    "compare --nproc-per-node with torch.cuda.device_count() on each machine",
    "call torch.cuda.set_device(LOCAL_RANK) before the first collective",
]
_SHARED_GPU = "more ranks were launched than there are GPUs, or two ranks chose the same one"
_GLOO_INTERFACE = "set GLOO_SOCKET_IFNAME to the interface that joins the machines"


def gpu_conflict(case: Case) -> Reading | None:
    """Diagnose ranks that share a GPU, or ask for one that does not exist."""
    reading = Reading("gpu-conflict", "", likely=[_SHARED_GPU], next_steps=list(_ONE_GPU_EACH))
    errors = case.causes("nccl-error")
    misuse = [e for e in errors if e["what"] == "invalid usage" or e["code"] == "InvalidUsage"]
    absent = [e for e in case.causes("crash", "cuda-error") if "device ordinal" in e["text"]]
    duplicates = case.evidence.of("duplicate-gpu")
    if pairs := [event for event in duplicates if event["a"]]:
        ranks = {int(pair[side]) for pair in pairs for side in "ab"}
        reading.summary = f"{name_ranks(ranks)} do not each have a GPU of their own, as NCCL needs"
        reading.proven.append(f"NCCL found ranks {pairs[0]['a']} and {pairs[0]['b']} on one GPU")
    elif duplicates:
        reading.summary = "several ranks use one GPU, and NCCL needs one for each"
        reading.proven.append(f'NCCL said "{duplicates[0].quote}"')
    elif absent:
        who = name_processes(absent)
        reading.summary = f"{who} asked for a GPU that does not exist"
        reading.proven.append(f"{who} failed{where(absent)} with {absent[0]['text']}")
        reading.likely = ["more ranks than visible GPUs, or a global rank used as a device index"]
        reading.next_steps[1] = "choose the device by LOCAL_RANK, and check CUDA_VISIBLE_DEVICES"
        reading.culprits = ranks_of(absent)
        return case.add_victims(reading)
    elif misuse and not named_fault(case.evidence.of("nccl-detail")):
        calls = {operation(event["op"]) for event in case.evidence.of("call")}
        # A loose source line belongs to no known error, so it counts only if all agree.
        place = where(misuse) or (f" in {calls.pop()}" if len(calls) == 1 else "")
        several = len(ranks_of(misuse)) > 1 or any(event.count > 1 for event in misuse)
        who = name_processes(misuse) if ranks_of(misuse) or not several else "several ranks"
        reading.summary = f"NCCL refused a call on {who}: likely two ranks share a GPU"
        reading.proven.append(f'{who} got "invalid usage" from NCCL{place}')
        reading.unknown.append(
            'which GPUs the ranks had; with NCCL_DEBUG=WARN, "Duplicate GPU detected" confirms this'
        )
    else:
        return None
    if any(event["code"] for event in misuse):
        reading.misleading.append("the text after ncclInvalidUsage is generic, not about this job")
    return reading


def address_in_use(case: Case) -> Reading | None:
    """Diagnose a store that could not listen on its port."""
    events = case.causes("address-in-use")
    if not events:
        return None
    port = next((f"port {event['port']}" for event in events if event["port"]), "its port")
    return Reading(
        "address-in-use",
        f"the job's store could not start: {port} is already in use",
        proven=[f"the store could not listen on {port}{where(events)}"],
        likely=[
            "another job or a leftover process holds it, or two processes think they are rank 0"
        ],
        next_steps=[
            (
                "find the holder with `ss -ltnp`, or choose another --master-port; on one machine, "
                "`torchrun --standalone` picks a free one"
            )
        ],
    )


def gloo_on_loopback(case: Case) -> Reading | None:
    """Diagnose gloo failing to connect after it chose a loopback address.

    Loopback is right for a job on one machine, so it counts only where connecting failed.
    """
    signs = case.evidence.of("gloo-loopback")
    failures = case.causes("no-mesh")
    if not signs or not failures:
        return None
    address = next((event["address"] for event in signs if event["address"]), "")
    seen = f"a peer's address is {address}" if address else "it fell back to the loopback address"
    return Reading(
        "launch-mismatch",
        f"gloo could not connect the ranks, likely because {seen}",
        proven=[f'{name_processes(failures)} got "{failures[0].quote}"{where(failures)}', seen],
        likely=["a host name resolves to loopback or to nothing, so other machines can't reach it"],
        unknown=["whether the job spans machines; if it does not, a peer had ended"],
        next_steps=[f"{_GLOO_INTERFACE}, on each of them; or correct /etc/hosts"],
        retry=None if address and len(signs) == 1 else False,
    )


def no_id_at_init(case: Case) -> Reading | None:
    """Diagnose ProcessGroupNCCL2's timeout in `init_process_group`, waiting for rank 0's id."""
    if not (events := case.evidence.of("no-id-at-init")):
        return None
    return Reading(
        "rank-stalled",
        f"{name_processes(events)} never got NCCL's setup data from rank 0",
        proven=[f"{name_processes(events)} timed out{where(events)}"],
        likely=["rank 0 had not reached init_process_group: not started, slow, stuck or dead"],
        misleading=["the store's timeout is no sign of a network fault"],
        unknown=["what rank 0 was doing"],
        next_steps=["read the last lines of rank 0"],
        culprits={0},
    )


def no_nccl_id(case: Case) -> Reading | None:
    """Diagnose ranks that never got the `ncclUniqueId` at a group's first call."""
    events = case.evidence.of("no-nccl-id")
    if not events:
        return None
    members = [event for event in events if event.rank is not None] or events
    waiters = {int(e["member"]) if e.rank is None else e.rank for e in members}
    # A send or receive has a communicator of its own, keyed by both ranks.
    is_global = all(e.rank in (None, e.number("member")) and ":" not in e["key"] for e in events)
    host = "rank 0" if is_global else "the first rank of their group"
    timed_out = any("imeout" in event["why"] for event in events)
    reading = Reading(
        "rank-stalled" if timed_out else "connection-lost",
        f"{name_ranks(waiters)} never got NCCL's setup data from {host}",
        proven=[f"{name_ranks(waiters)} failed{where(events)}, setting up a group's first call"],
        bystanders=[f"{name_ranks(waiters)} only waited"],
        unknown=[f"what {host} was doing"],
        next_steps=[f"read the last lines of {host}", f"{RERUN}: it shows where that rank is"],
        victims=waiters,
    )
    if timed_out:
        reading.likely.append(
            f"{host} had not reached that call: it was preparing data alone, was stuck, or skips it"
        )
        reading.misleading.append("the store's timeout is no sign of a network fault")
        reading.culprits = {0} if is_global else set()
    else:
        reading.likely.append("the store's host (rank 0, or its torchrun) had already ended")
    if all(event.rank is None for event in events):
        reading.unknown.append("whether this was a subgroup, whose own ranks these would be")
    return reading


def rendezvous(case: Case) -> Reading | None:
    """Diagnose failures to join the job or reach its store, and torchrun's exit barrier."""
    evidence = case.evidence
    reading = Reading("rendezvous-incomplete", "")
    if event := evidence.first("exit-barrier"):
        reading.code = "rank-stalled"
        reading.summary = "this machine's workers finished, but torchrun gave up on the others"
        reading.proven.append("torchrun's exit barrier failed after the local workers had ended")
        reading.likely.append("a rank elsewhere was still working (saving, evaluating) or failed")
        reading.next_steps += ["end the script with a barrier", ALL_LOGS]
    elif event := evidence.first("too-few-joined"):
        joined = int(event["joined"])
        size = int(event["size"])
        reading.summary = f"{joined} processes joined where {size} were expected"
        if joined < size:
            reading.summary = f"only {joined} of {size} processes joined the group"
            reading.likely.append("the rest never started, failed early, or use another address")
        else:
            reading.likely.append(
                "the store is left over from an earlier run, or two jobs share it"
            )
        reading.proven.append(f"the wait{where([event])} timed out with {joined} of {size} counted")
        reading.unknown.append("which ranks are missing or extra")
        reading.next_steps.append("check WORLD_SIZE, MASTER_ADDR and MASTER_PORT on every machine")
    elif events := evidence.of("store-unreachable"):
        named = next((f" at {e['host']}:{e['port']}" for e in events if e["host"]), "")
        reading.summary = f"{name_processes(events)} could not reach the job's store{named}"
        reading.proven.append(f"connecting to the store{named} failed{where(events)}")
        reading.likely.append(
            "rank 0 never started or had ended, or the address is wrong or blocked"
        )
        reading.next_steps.append("read rank 0's log, then try that port from this machine (nc -z)")
    elif events := evidence.of("no-mesh"):
        reading.summary = "gloo could not connect the ranks to each other"
        reading.proven.append(f'{name_processes(events)} got "{events[0].quote}"{where(events)}')
        reading.likely.append(
            "a host name resolves to loopback or a wrong interface, or a peer died"
        )
        reading.next_steps.append(_GLOO_INTERFACE)
    elif events := evidence.of("store-timeout"):
        who = name_processes(events)
        place = first_place(events)
        at_start = (place and place.activity == INIT) or "Rendezvous" in events[0].quote
        reading.code = reading.code if at_start else "timeout"
        awaited = "the others to join the job" if at_start else "a peer's key in the store"
        reading.summary = f"{who} timed out waiting for {awaited}"
        reading.proven.append(f"{who} timed out on the store{where(events)}")
        reading.likely.append("a peer never reached that point: not started, slow, stuck or dead")
        reading.unknown.append("which peer is missing, and why")
        reading.next_steps += [f"check that every rank started, and {ALL_LOGS}", RERUN]
        reading.victims = ranks_of(events)
    else:
        return None
    return reading
