"""The leader's merged view of a job gives the finding that every rank's own details would."""

import random
import re

import pytest
from mesh_jobs import CODES, MeshJob, site
from played_jobs import PlayedJob
from programs import FAULTS, correct, faulty
from simulation import TIMEOUT, Simulation

from safe_dist._diagnose import scope
from safe_dist._diagnose.inquiry import Inquiry
from safe_dist._model.calls import Record
from safe_dist._model.pace import Spread
from safe_dist._model.replicas import Check, Replica, Samples
from safe_dist._rank.watch import choice

SEEDS = 5
SHAPES = [(96,), (8, 20), (2, 24, 3), (4, 4, 8), (20, 18)]


@pytest.fixture(autouse=True)
def panels(monkeypatch):
    """Every rank that can be merged is, and the panels that leaders choose are collected."""
    chosen = []
    panel = choice._Choice.panel
    monkeypatch.setattr(choice, "_SHOWN_APART", 0)
    monkeypatch.setattr(choice.protocol, "SMALL_WORLD", 0)
    monkeypatch.setattr(
        choice._Choice, "panel", lambda self: chosen.append(panel(self)) or chosen[-1]
    )
    return chosen


def essence(verdict):
    found = verdict and verdict.diagnosis
    # A stand-in's pace is within 3% of those that it stands for.
    summary = found and re.sub(r"\d+%", "", found.summary)
    return found and (found.code, found.culprits, found.hosts, summary, found.why, found.fix)


def unmerged(details):
    inquiry = Inquiry(warn_after=5)
    assessment = inquiry.assess(details)
    diagnosis = inquiry.diagnose(assessment)
    return diagnosis and scope.verdict_for(assessment, diagnosis, ())


def merged(details, seed):
    """The job stands still, so that both views are of the same moment."""
    details = [one._replace(run="run") for one in details]
    heartbeats = [one._replace(history=()) for one in details]

    def describe(rank, now, history=0):
        return (details if history else heartbeats)[rank]

    job = PlayedJob(describe, len(details), per_machine=8, puppets=True, seed=seed)
    job.run(2, until=lambda: job.heard)
    return next((verdicts[0] for one in job.working() if (verdicts := one.exchange.verdicts)), None)


def assert_alike(details, seed, code):
    whole = unmerged(details)
    assert (whole and whole.diagnosis.code) == code, seed
    found = merged(details, seed)
    assert essence(found) == essence(whole), seed
    if whole:
        assert found.recoverable == whole.recoverable, seed
        assert bool(found.groups) == bool(whole.groups), seed
        # Calls that time out far from the cause are left to the next looks.
        assert set(found.groups) <= set(whole.groups), seed
        assert code in scope.STALLS or set(found.groups) == set(whole.groups), seed


@pytest.mark.parametrize("fault", FAULTS)
def test_a_random_program_with_a_fault(fault, panels):
    for seed in range(SEEDS):
        program = faulty(seed, fault, world=40, length=5)
        simulation = Simulation(program, seed)
        while simulation.step():
            pass
        details = simulation.snapshots(TIMEOUT + 1 if fault == "stall" else 1)
        assert_alike(details, seed, program.code)
    assert any(panel.merges for panel in panels)


def test_a_correct_program_at_a_random_moment(panels):
    for seed in range(SEEDS):
        simulation = Simulation(correct(seed, world=40, length=8), seed)
        for _ in range(simulation.rng.randrange(400)):
            simulation.step()
        assert_alike(simulation.snapshots(TIMEOUT - 1), seed, None)
    assert any(panel.merges for panel in panels)


def mesh(seed, fault=None):
    rng = random.Random(seed)
    job = MeshJob(SHAPES[seed % len(SHAPES)], fault, timeout=TIMEOUT)
    job.culprit = rng.randrange(job.world)
    age = TIMEOUT + 1 if fault == "stall" else 1
    return job, [job.snapshot(rank, age, history=2) for rank in range(job.world)]


@pytest.mark.parametrize("fault", CODES)
def test_a_mesh_that_hangs(fault, panels):
    for seed in range(SEEDS):
        assert_alike(mesh(seed, fault)[1], seed, CODES[fault])
    assert any(panel.merges for panel in panels)


def runs_on(job, one):
    """The culprit's last call on its widest group was another, and nobody waits."""
    odd = one.rank == job.culprit
    *others, widest, default = one.groups
    *history, last, final = one.history
    if odd:
        last = last._replace(operation=last.operation._replace(reduce="max"))
        widest = widest._replace(digest=widest.digest + 1)
    groups = *others, widest, default
    return one._replace(groups=groups, history=(*history, last, final), disagrees=odd)


def drifts(job, one):
    (replica,) = one.replicas
    odd = one.rank == job.culprit
    checks = Check(100, 100, 1, 100), Check(200, 200, 2 + odd, 200)
    replicas = (Replica(replica.model, checks, one.samples.group, site=site(70)),)
    return one._replace(replicas=replicas, disagrees=odd)


def repeats(job, one):
    samples = Samples("0", 7, (0, 1, 2), "SequentialSampler", site(20))
    return one._replace(samples=samples, disagrees=True)


def meets_a_nan(job, one):
    """The reduction spreads it, so the others have it in their next call."""
    last = one.history[-1]
    later = one.rank != job.culprit
    call = Record("0", last.position - 1 + later, last.operation, last.site, 5.0 + later)
    return one._replace(non_finite=call)


def lags(job, one):
    rng = random.Random(one.rank)
    work = 1.5 if one.rank == job.culprit else rng.uniform(0.98, 1.02)
    work, wait = (Spread(0.97 * x, x, 1.03 * x) for x in (work, 1.6 - work))
    groups = tuple(state.name for state in one.groups[:-1])
    return one._replace(pace=one.pace._replace(work=work, wait=wait, groups=groups))


def rests(job, one):
    return one._replace(idle=TIMEOUT + 1, at_rest=TIMEOUT + 1 + one.rank % 3)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (runs_on, "collective-mismatch"),
        (drifts, "replica-drift"),
        (repeats, "data-repeats"),
        (meets_a_nan, "non-finite"),
        (lags, "straggler"),
        (rests, "job-stalled"),
    ],
)
def test_a_mesh_with_a_fault_that_keeps_nobody_waiting(change, code, panels):
    for seed in range(SEEDS):
        job, details = mesh(seed)
        assert_alike([change(job, one) for one in details], seed, code)
    assert any(panel.merges for panel in panels)
