import bz2
import gzip
import io
import json
import lzma
import random
import re
import tracemalloc

import pytest
from log_samples import ALL_REDUCE, PEER_CLOSED, torchrun, traceback, watchdog, watchdogs
from xopen import xopen

from safe_dist._explain.logs import LogError, decode, read_logs

MISMATCH = watchdog(0, op="BROADCAST") + watchdogs([1, 2]) + torchrun(1, -6, stopped=2)
CRASH = traceback("KeyError: 'x'", 1) + traceback(PEER_CLOSED, 0, ALL_REDUCE) + torchrun(0, 1)
UNRANKED = traceback("ValueError: bad") + torchrun(3, 1, stopped=3)


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines())


def compressed(log, kind):
    packed = io.BytesIO()
    with xopen(packed, "wb", format=kind, threads=0) as file:
        file.write(log.encode())
    return packed.getvalue()


FORMS = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "no-last-newline": str.rstrip,
    "bom": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-16-le": lambda log: log.encode("utf-16-le"),
    "utf-16-be": lambda log: log.encode("utf-16-be"),
    "utf-32": lambda log: log.encode("utf-32"),
    "utf-16-cyrillic": lambda log: ("\u042d\u043f\u043e\u0445\u0430\n" * 900 + log).encode(
        "utf-16-le"
    ),
    "utf-16-appended": lambda log: b"start\n" * 900 + log.encode("utf-16-le"),
    "gbk": lambda log: ("\u8bad\u7ec3\n" * 900 + log).encode("gbk"),
    "latin-1": lambda log: f"d\xe9but\n{log}".encode("latin-1"),
    "holes": lambda log: "\0" * 9000 + log,
    "gzip": lambda log: gzip.compress(log.encode("utf-16")),
    "bzip2": lambda log: bz2.compress(log.encode()),
    "xz": lambda log: lzma.compress(log.encode()),
    "zstd": lambda log: compressed(log, "zst"),
    "colour": lambda log: re.sub(r"\d+", lambda number: f"\x1b[1;31m{number[0]}\x1b[0m", log),
    "nbsp": lambda log: log.replace(" ", "\xa0"),
    "srun": each_line(lambda line: f" 3: {line}"),
    "tee": each_line(lambda line: f"[default2]:{line}"),
    "kubectl": each_line(lambda line: f"[pod/job-0/main] 2025-03-14T08:10:00.1Z {line}"),
    "docker": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "bar": each_line(lambda line: f"\r 5%|\u2588   | 5/99 [00:01<00:20, 4.1it/s]{line}"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("log", [MISMATCH, CRASH, UNRANKED], ids=["mismatch", "crash", "unranked"])
def test_every_form_reads_the_same(read, log, form):
    assert read(FORMS[form](log)).as_json() == read(log).as_json()


@pytest.mark.parametrize("size", [7, 101, 4999])
def test_block_boundaries_change_nothing(read, monkeypatch, size):
    log = "x" * 20_000 + MISMATCH.replace("\n", " " * 9000, 6)
    expected = read(MISMATCH).as_json()
    monkeypatch.setattr(decode, "BLOCK_BYTES", size)
    assert read(log).as_json() == expected


def test_messages_glued_on_one_line(read):
    assert read(MISMATCH.replace("\n", "", 5)).as_json() == read(MISMATCH).as_json()


def test_a_number_broken_by_the_terminal_is_rejoined(read):
    log = watchdog(0) + watchdog(1).replace("NumelIn=51", "NumelIn=51\n")
    assert read(log).as_json() == read(watchdogs([0, 1])).as_json()


def test_a_long_line_takes_little_memory(tmp_path):
    path = tmp_path / "long.log"
    path.write_text("=" * 16_000_000 + MISMATCH)
    tracemalloc.start()
    try:
        assert read_logs([str(path)]).culprits == {0}
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_the_middle_of_a_line_of_countless_messages_is_left_out(read):
    line = "upload failed with TimeoutError, will try again; " * 100_000
    reading = read(line + MISMATCH)
    assert reading.culprits == {0} and "whose middle was not read" in " ".join(reading.unknown)
    assert read(f"{line[:400_000]}\n" * 4 + MISMATCH).text() == read(MISMATCH).text()


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_a_log_that_unpacks_to_far_more_than_its_size_is_refused(read, monkeypatch, compress):
    monkeypatch.setattr(decode, "_MAX_UNPACKED_BYTES", 1 << 20)
    log = (b"epoch 1\n" * 200_000) + CRASH.encode()
    with pytest.raises(LogError, match="unpacks to over 1 MiB"):
        read(compress(log))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log)))
    assert read_logs(["-"]).culprits == {1}
    varied = "".join(f"step {step}\n" for step in range(0, 20_000_000, 197))
    assert read(compress((varied + CRASH).encode())).culprits == {1}


def test_standard_input(read, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CRASH.encode()))))
    assert read_logs(["-"]).as_json() == read(CRASH).as_json()


def test_a_file_is_known_by_its_content_and_not_its_name(read, tmp_path):
    (tmp_path / "unpacked.gz").write_text(CRASH)
    assert read_logs([str(tmp_path / "unpacked.gz")]).as_json() == read(CRASH).as_json()


def test_a_truncated_archive_is_read_as_far_as_it_goes(read):
    reading = read(gzip.compress(CRASH.encode())[:-12])
    assert reading.culprits == {1}
    assert "cut short" in reading.unknown[-1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (bytes(100), "only zero bytes"),
        (random.Random(0).randbytes(5000), "binary data"),
        (b"PK\x03\x04weights", "checkpoint"),
        (b"\x1f\x8bnot really gzip", "cannot read"),
    ],
    ids=["empty", "blank", "zeros", "random", "zip", "damaged"],
)
def test_what_is_no_log(read, content, words):
    with pytest.raises(LogError, match=words):
        read(content)


def test_unreadable_paths(tmp_path):
    with pytest.raises(LogError, match=r"cannot read .*absent"):
        read_logs([str(tmp_path / "absent")])
    with pytest.raises(LogError, match="is a directory"):
        read_logs([str(tmp_path)])


def test_one_empty_file_among_others_is_fine(read):
    assert read("", CRASH).found


def test_quoted_text_cannot_drive_the_terminal(read):
    text = read(traceback("ValueError: a\x1b]0;title\x07b\x08\x9b\u202ec\x1b", 0)).text()
    assert "ValueError: abc" in text
    assert text.replace("\n", "").isprintable()


def test_damaged_logs_never_crash_the_reader(read):
    chance = random.Random(0)
    for _ in range(150):
        lines = (MISMATCH + CRASH + UNRANKED).splitlines(keepends=True)
        lines = chance.sample(lines, chance.randint(1, 12))
        log = "".join(line[: chance.choice([None, None, chance.randint(1, 200)])] for line in lines)
        assert read("start\n" + log).summary


def test_the_json_keys(read):
    data = json.loads(json.dumps(read(CRASH).as_json()))
    assert list(data) == [
        *("format", "found", "code", "summary", "culprits", "victims"),
        *("hosts", "time", "step", "retry", "text"),
    ]
    assert (data["format"], data["found"], data["culprits"]) == (1, True, [1])
