"""These rules turn evidence into a reading. Each knows one failure; the first cause wins."""

from safe_dist._model.codes import NO_FAULT

from ..evidence import Evidence
from ..phrases import shorten
from ..reading import Reading
from . import crashes, deaths, mismatches, startup, timeouts, transport
from .case import Case

# Causes come before the symptoms that they produce on other ranks.
_RULES = (
    startup.gpu_conflict,
    startup.address_in_use,
    crashes.certain_crash,
    mismatches.fingerprints,
    mismatches.gloo_sizes,
    mismatches.ddp_models,
    mismatches.ddp_gradients,
    deaths.killed,
    deaths.stopped_from_outside,
    crashes.probable_crash,
    deaths.failed_first,
    timeouts.monitored_barrier,
    transport.nccl_error_first,
    timeouts.nccl_timeout,
    timeouts.gloo_timeout,
    timeouts.bare_timeout,
    startup.no_nccl_id,
    transport.stuck_watchdog,
    startup.rendezvous,
    transport.nccl_error,
    transport.lost_peer,
    deaths.unexplained_exit,
)


def diagnose(evidence: Evidence) -> Reading:
    case = Case(evidence)
    readings = (rule(case) for rule in (_own_finding, *_RULES))
    reading = next(filter(None, readings), None) or _nothing_found(evidence)
    if evidence.first("restart"):
        reading.unknown.append(
            "torchrun restarted the workers, so these lines may come from different attempts; "
            "cut the log to one attempt to be sure"
        )
    elif case.holds_several_runs():
        reading.unknown.append(
            "the failures are far apart or repeat, so this is likely several runs, which the "
            "reading may mix; cut the log to one run"
        )
    reading.unknown += evidence.caveats[:2]
    return reading


def _own_finding(case: Case) -> Reading | None:
    errors = [event for event in case.evidence.of("safe-dist") if event["severity"] == "error"]
    if not errors:
        return None
    first = errors[0]
    saved = [e for e in case.evidence.of("safe-dist-file") if first.precedes(e)]
    return Reading(
        "already-diagnosed",
        f"safe_dist has already diagnosed this job: error[{first['code']}]: {first['summary']}",
        proven=["the log holds safe_dist's own report, which knows more than torch's messages"],
        next_steps=[
            f'search the log for "error[{first["code"]}]" and read the lines under it'
            + (f"; the report is also saved as {saved[0]['path']}" if saved else "")
        ],
    )


def _nothing_found(evidence: Evidence) -> Reading:
    reading = Reading(
        NO_FAULT,
        "no known distributed failure in this log",
        unknown=["whether the job was healthy: a hang prints nothing until its timeout expires"],
        next_steps=[
            "check that this is the job's stderr, and pass the logs of all its machines",
            "if the job hangs in silence, run it as `SAFE_DIST=1 torchrun ...`",
        ],
    )
    if crashed := evidence.of("crash"):
        reading.proven.append(
            f"there is an exception, but nothing ties it to a rank: {crashed[-1].quote}"
        )
    if warning := evidence.first("safe-dist"):
        reading.proven.append(f"safe_dist warned: {shorten(warning.quote, 180)}")
    return reading
