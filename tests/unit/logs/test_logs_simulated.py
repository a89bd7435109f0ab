"""These logs are stock torch's own; simulated/regenerate.py holds the job behind each."""

import textwrap
from pathlib import Path

import pytest

FOLDER = Path(__file__).with_name("simulated")
NAMES = sorted(path.stem for path in FOLDER.glob("*.log"))
# Each log has its code, culprits, retry, and words of its headline.
EXPECTED = {
    "stuck_rank": ("rank-stalled", [1], None, "ranks 0, 2 waited 8s in all_reduce #2 for rank 1"),
    "stuck_rank_desync_debug": ("rank-stalled", [1], None, "for rank 1"),
    "stuck_rank_nccl2": ("timeout", [], None, "ranks 0, 2 waited"),
    "stuck_gpu": ("timeout", [], None, "ranks 0-2 all waited"),
    "sizes_differ": ("out-of-step", [], None, "rank 2 is out of step"),
    "coalesced_sizes_differ": ("collective-mismatch", [2], False, "all_gather #2 (40 elements)"),
    "coalesced_stuck_rank": ("rank-stalled", [1], None, "in coalesced all_gather #2 for rank 1"),
    "coalesced_receives": ("timeout", [], None, "does not name the cause"),
    "store_host_dies": ("connection-lost", [], True, "ranks 1-2 lost the job's store"),
    "peer_dies": ("nccl-error", [], True, 'ranks 0, 2 got "remote process exited"'),
    "peer_dies_nccl2": ("nccl-error", [], True, 'ranks 0, 2 got "remote process exited"'),
    "late_to_init_nccl2": ("rank-stalled", [0], None, "never got NCCL's setup data from rank 0"),
    "unused_parameters": ("ddp-gradients", [1], False, "no gradient on rank 1"),
    "marked_twice": ("ddp-gradients", [0, 1, 2], False, "gradient of head.bias twice"),
}


def log(name):
    return (FOLDER / f"{name}.log").read_text()


def wrapped(text, width):
    lines = text.splitlines()
    rows = (line[at : at + width] for line in lines for at in range(0, len(line), width))
    return "\n".join(row.rstrip(" ") for row in rows)


@pytest.mark.parametrize("name", NAMES)
def test_each_job_is_read_for_what_it_did(read, name):
    data = read(log(name)).as_json()
    *values, words = EXPECTED[name]
    assert [data["code"], data["culprits"], data["retry"]] == values
    assert words in data["summary"]


@pytest.mark.parametrize("name", NAMES)
def test_a_terminals_width_changes_nothing(read, name):
    expected = read(log(name))
    for width in (80, 97, 120, 143, 211):
        reading = read(f"$ torchrun {'--option ' * 30}\n" + wrapped(log(name), width))
        assert (reading.summary, reading.culprits) == (expected.summary, expected.culprits), width


@pytest.mark.parametrize("name", NAMES)
def test_wrapping_between_words_or_padding_changes_nothing(read, name):
    expected = read(log(name))
    lines = log(name).splitlines()
    copies = [
        [row for line in lines for row in textwrap.wrap(line, width, break_on_hyphens=False)]
        for width in (100, 132, 200)
    ]
    copies.append([row.ljust(150) for row in wrapped(log(name), 150).splitlines()])
    for rows in copies:
        reading = read("\n".join(rows))
        assert (reading.summary, reading.culprits) == (expected.summary, expected.culprits)


@pytest.mark.parametrize("name", NAMES)
def test_a_launchers_prefix_changes_nothing(read, name):
    lines = log(name).splitlines(keepends=True)
    assert read("".join(f" 3: {line}" for line in lines)).as_json() == read(log(name)).as_json()


def test_a_store_connection_that_was_retried_explains_nothing_later(read):
    retried = log("store_host_dies").splitlines(keepends=True)[0]
    assert "failed on SocketImpl" in retried and read(retried).code == "connection-lost"
    assert read(retried + log("stuck_gpu")).as_json() == read(log("stuck_gpu")).as_json()


def test_the_counters_show_who_was_behind(read):
    assert "rank 1 had issued and finished calls up to #1" in read(log("stuck_rank")).proven
    assert "rank 2 had issued calls up to #4 and finished up to #2" in (
        read(log("sizes_differ")).proven
    )


def test_the_parameters_are_named(read):
    reading = read(log("unused_parameters"))
    assert "without a gradient on rank 1: head.bias, head.weight" in reading.proven
    assert reading.victims == {0, 2}


def test_store_warnings_alone_may_be_a_healthy_end(read):
    reading = read(
        "".join(line for line in log("store_host_dies").splitlines(True) if "[W" in line)
    )
    assert "whether the job failed" in reading.unknown[-1]
    assert reading.as_json()["retry"] is None


def test_the_dumps_that_nccl2_wrote_are_pointed_to(read):
    assert "torch dumped its Flight Recorder" in read(log("stuck_rank_nccl2")).next_steps[0]
