"""Files that a release saved open whole. The samples are from one real job on two ranks."""

import contextlib
import gzip
import json
import shutil
from pathlib import Path

import pytest

from safe_dist._journal.reader import JournalFile
from safe_dist._model.codec import decode_snapshot

SAMPLES = Path(__file__).parents[1] / "formats" / "1"
RUN = "20261225-140252-08a927"
TRACES, JOURNALS = "trace-*.jsonl", "*.journal.gz"


def unpacked(pattern, folder):
    folder.mkdir()
    for path in SAMPLES.glob(pattern):
        if path.suffix == ".gz":
            (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        else:
            shutil.copy(path, folder)
    return sorted(folder.iterdir())


def read(path):
    if path.suffix == ".jsonl":
        return decode_snapshot(path.read_bytes())
    with contextlib.closing(JournalFile(path)) as file:
        return file.reader().snapshot(2000, {})


def test_a_finding_is_shown_as_it_was_saved(cli):
    saved = json.loads((SAMPLES / "finding-1.json").read_text())
    answer = cli("explain", SAMPLES / "finding-1.json", "--json").json
    assert saved["text"] in answer["text"]
    for key in ("code", "culprits", "summary"):
        assert answer[key] == saved[key]


@pytest.mark.parametrize("pattern", [TRACES, JOURNALS])
def test_the_calls_alone_give_the_diagnosis(cli, tmp_path, pattern):
    unpacked(pattern, tmp_path / "run")
    answer = cli("explain", "run", "--json").json
    assert answer["code"] == "collective-mismatch"
    for words in ("#12", "train.py:20", "dist.broadcast(torch.ones(8), 0)", "train.py:18"):
        assert words in answer["text"]
    assert "cannot read" not in answer["text"]


@pytest.mark.parametrize("pattern", [TRACES, JOURNALS])
def test_every_call_and_the_ranks_state_are_read(tmp_path, pattern):
    first, second = map(read, unpacked(pattern, tmp_path / "run"))
    assert (first.rank, second.rank, first.world, first.run) == (0, 1, 2, RUN)
    assert (first.training.steps, first.training.forwards, first.training.wraps) == (5, 5, 1)
    if pattern == TRACES:  # The journals went on until the error had left the section.
        assert (first.section, first.allowance) == ("évaluation", 3600)
    assert [(group.name, group.calls) for group in first.groups] == [("0", 12), ("1", 5)]
    assert len(first.history) == len(second.history) == 19

    *_, reduction, message, last = first.history
    assert (reduction.group, reduction.position, reduction.steps) == ("1", 5, 5)
    assert (reduction.operation.reduce, reduction.operation.shape) == ("max", (2,))
    assert (message.operation.name, message.operation.peer, message.operation.tag) == ("recv", 1, 7)
    assert reduction.started < reduction.ended <= message.started < last.started
    assert (last.operation.dtype, last.operation.root, last.ended) == ("float32", 0, 0)
    assert last.site.frames[0][:3] == ("train.py", 20, "<module>")
    assert last.before == second.history[-1].before != 0
    assert [record.site.via for record in first.history].count("ddp-backward") == 5
