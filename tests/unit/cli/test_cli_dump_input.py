"""A dump is untrusted."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import random
import subprocess
import sys
import tarfile
import tracemalloc
from pathlib import Path

import pytest
from made_up_dumps import absent, written

from safe_dist._explain.dumps import dump_loading, plain
from safe_dist._explain.dumps.dump import read_dump
from safe_dist._model.codec import UnreadableError

FIRST = Path("dumps/nccl_trace_rank_0")
# Each level holds the one before twice, so hashing the last would take 2**200 steps.
DOUBLING = b"\x80\x02Nq\x00" + b"h\x00\x86q\x00" * 200


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pickle.dumps({"entries": [MakesAFolder()]}, 2), "more than plain data (GLOBAL)"),
        (pickle.dumps({"entries": [MakesAFolder()]}, 5), "more than plain data (STACK_GLOBAL)"),
        (pickle.dumps(MakesAFolder(), 0), "no pickle"),
        (b"\x80\x02Nr\xff\xff\xff\x7f.", "damaged"),
        (b"\x80\x02X\xff\xff\xff\xffabc.", "damaged"),
        (b"\x80\x04\x8e" + b"\x7f" * 8 + b".", "more than plain data (BINBYTES8)"),
        (DOUBLING + b"}h\x00Ns.", "a key that is not text"),
        (DOUBLING + b".", "not a Flight Recorder dump"),
        (b"\x80\x02N" + b"\x85" * 100_000 + b".", "not a Flight Recorder dump"),
        (b"\x80\x02}X\x07\x00\x00\x00entries" + DOUBLING[2:] + b"s.", "not laid out as torch"),
        (b"[" * 100_000, "not valid JSON"),
        (b"", "it is empty"),
        (b'{"entries": [{"seq_id": 1}]}', "which torch 2.4 and later write"),
        (b'{"pg_config": {"0": {"desc": "", "ranks": "[0, 99999999999]"}}}', "past the limit"),
        (b'{"pg_config": {}, "entries": []}', "recorder was off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_clear_and_small(cli, content, reason):
    FIRST.parent.mkdir()
    FIRST.write_bytes(content)
    tracemalloc.start()
    try:
        answer = cli("explain", "dumps")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert answer.status == 2 and reason in answer.err
    assert peak < 30e6 and not Path("ran").exists()


def test_the_limits_on_size(cli, monkeypatch):
    written(absent(1, 0))
    monkeypatch.setattr(plain, "MAX_CONTAINERS", 20)
    assert "past the limit" in cli("explain", "dumps").err
    written(absent(1, 0), protocol=None)
    assert "past the limit" in cli("explain", "dumps").err
    os.truncate(FIRST, dump_loading.MAX_DUMP_BYTES + 1)
    assert "over 128 MiB" in cli("explain", "dumps").err


def test_shared_references_are_read_once(cli):
    data = absent(2, 1)[0].dump()
    entry = data["entries"][-1]
    entry["frames"] = [{"name": "f" * 100_000, "filename": "x" * 100_000, "line": 1}] * 20_000
    entry["input_sizes"] = [[2] * 20_000] * 20_000
    data["entries"] = [entry] * 50_000
    FIRST.parent.mkdir()
    FIRST.write_bytes(pickle.dumps(data, 2))
    answer = cli("explain", "dumps")
    assert answer.status == 3 and len(answer.out) < 10_000


def test_a_damaged_dump_is_a_note_and_its_rank_is_not_blamed(cli):
    written(absent(3, 0))
    FIRST.write_bytes(FIRST.read_bytes()[:700])
    answer = cli("explain", "dumps")
    assert answer.status == 3 and "nccl_trace_rank_0: the pickle is damaged or cut" in answer.out


def test_many_dumps_are_read_by_several_processes(cli):
    written(absent(40, 17, steps=3))
    FIRST.write_bytes(b"")
    line = [sys.executable, "-m", "safe_dist", "explain", "dumps"]
    answer = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert (answer.returncode, answer.stderr) == (1, "")
    assert "waited for rank 17" in answer.stdout and "rank_0: it is empty" in answer.stdout


def test_a_dump_needs_its_rank_and_opens_no_other_file(cli):
    os.mkfifo("train.py")
    assert cli("explain", written(absent(2, 1))).status == 1
    FIRST.rename("trace.pkl")
    assert "name must end in its rank" in cli("explain", "trace.pkl").err


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("nccl_trace_rank_{}.gz", gzip.compress),
        ("dump_{}.pkl.bz2", bz2.compress),
        ("t{}", lzma.compress),
        ("unpacked_trace_rank_{}.gz", bytes),
        ("rank{}_dump.pkl", bytes),
        ("rank{}_of_3.pkl", bytes),
        ("nccl_trace_rank_{}.1", bytes),
        ("nccl_trace_rank_{} (2)", bytes),
        ("node_rank0_trace_{}", bytes),
    ],
)
def test_dumps_as_people_rename_and_pack_them(cli, name, pack):
    expected = cli("explain", "--json", written(absent(3, 2))).json["findings"]
    paths = list(Path(written(absent(3, 2), "copies", name)).iterdir())
    for path in paths:
        path.write_bytes(pack(path.read_bytes()))
    for arguments in (["copies"], paths):
        (found,) = cli("explain", "--json", *arguments).json["findings"]
        assert found["text"] == expected[0]["text"] and found["culprits"] == [2]


def test_a_packed_dump_is_held_to_the_limit_and_may_be_cut(cli, monkeypatch):
    written(absent(1, 0))
    packed = gzip.compress(FIRST.read_bytes())
    FIRST.write_bytes(packed[:-30])
    assert "cannot be unpacked" in cli("explain", "dumps").err
    monkeypatch.setattr(dump_loading, "MAX_DUMP_BYTES", len(packed))
    FIRST.write_bytes(packed)
    assert "past the limit" in cli("explain", "dumps").err
    with tarfile.open("all.tgz", "w:gz") as archive:
        archive.add(written(absent(3, 0), "more"))
    assert "unpack it first" in cli("explain", "all.tgz").err


@pytest.mark.parametrize("protocol", [2, None])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_piped_dump_is_refused_with_the_way_to_read_it(cli, monkeypatch, protocol, pack):
    written(absent(3, 1), protocol=protocol)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(pack(FIRST.read_bytes()))))
    answer = cli("explain", "-")
    assert (answer.status, answer.out) == (2, "")
    assert "standard input holds a Flight Recorder dump" in answer.err
    assert "give that folder" in answer.err


def test_a_log_points_to_the_dumps_beside_it(cli):
    Path("out").mkdir()
    Path("out/b.log").write_text("epoch 1\n")
    assert "dumps" not in cli("explain", "out/b.log").out
    for folder in ("out/a_dumps", "out/b dumps"):
        written(absent(2, 1), folder)
    assert cli("explain", "out/b.log").out.endswith("safe-dist explain 'out/b dumps' out/b.log\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_an_editor_saves_it(cli, encoding):
    expected = cli("explain", written(absent(3, 1), name="r{}.json", protocol=None))
    for path in Path("dumps").iterdir():
        path.write_text(
            json.dumps(json.loads(path.read_text(), parse_int=float), indent=4),
            encoding,
            newline="\r\n",
        )
    assert cli("explain", "dumps") == expected


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_is_read_as_pickle_reads_it(protocol):
    data = {"a": [None, True, False, 0, 255, 65535, -1, 2**62, -(2**40), 1.5, "é" * 300, (), (1,)]}
    data |= {
        "b": [(1, 2), (1, 2, 3), (1, 2, 3, 4), data["a"]],
        "c": [{"n": n} for n in range(2000)],
    }
    assert plain.load(pickle.dumps(data, protocol)) == json.loads(json.dumps(data))


def test_any_damage_is_read_or_refused():
    chance = random.Random(0)
    content = pickle.dumps(absent(2, 1)[0].batch(("send", 1)).dump(), 2)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(content)
        damaged[chance.randrange(len(content))] = chance.randrange(256)
        try:
            read_dump(bytes(damaged), 0.0)
        except UnreadableError:
            refused += 1
    assert 300 < refused < 1500


def test_no_value_of_a_field_crashes_the_command(cli):
    chance = random.Random(0)
    odd = [
        None,
        True,
        -1,
        0,
        2**62,
        1e308,
        "",
        "\ud800",
        "x:send 0->7",
        [],
        [[]],
        [[2**62] * 16],
        {},
    ]
    for _ in range(150):
        ranks = [one.batch(("send", 1 - one.rank), state="scheduled") for one in absent(2, 1)]
        written(ranks)
        data = ranks[0].dump()
        entry = chance.choice(data["entries"])
        entry[chance.choice(list(entry))] = chance.choice(odd)
        FIRST.write_bytes(pickle.dumps(data, 2))
        assert cli("explain", "dumps", "--calls").status in (1, 3)
        assert cli("timeline", "dumps", "--json").status == 0
