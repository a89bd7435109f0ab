"""These tests cover which files the command trusts, and which run it takes for the job's."""

import gzip
import os
from pathlib import Path

import pytest
from cli_runs import RUN, mismatched, rank_of, saved, stalled

from safe_dist._explain.runs import search
from safe_dist._model.snapshot import EXITED

LATER = "20260102-030409-012345"
SAMPLES = Path(__file__).parents[2] / "formats" / "1"
SAMPLE_RUN = "20261225-140252-08a927"
STRANGER = 54321


def healthy(**fields):
    return [rank_of(rank, 2, state=EXITED, **fields) for rank in range(2)]


def journals_in(folder):
    folder.mkdir(exist_ok=True)
    for packed in SAMPLES.glob("*.journal.gz"):
        (folder / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return sorted(folder.glob("*.journal"))


def give_away(*paths):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file to another user")
    for path in paths:
        os.chown(path, STRANGER, STRANGER)


def replace_with(make):
    def damage(path):
        path.unlink()
        make(path)

    return damage


DAMAGE = {
    "empty": lambda path: path.write_text(""),
    "later-format": lambda path: path.write_text('{"format": 9, "snapshot": []}\n'),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "bad-call": lambda path: path.write_text(path.read_text().replace('\n["0",7,', "\n?")),
    "fifo": replace_with(os.mkfifo),
    "dangling-link": replace_with(lambda path: path.symlink_to("nowhere")),
    "link-loop": replace_with(lambda path: path.symlink_to(path.name)),
    "bad-finding": lambda path: path.with_name("finding-1.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_run_with_an_unreadable_file_is_not_called_healthy(cli, damage):
    path = saved(healthy(), Path("runs")) / RUN / "trace-1.jsonl"
    assert cli("explain", "runs").status == 0
    DAMAGE[damage](path)
    answer = cli("explain", "runs", "--json")
    assert (answer.status, answer.json["code"], answer.json["culprits"]) == (3, "unknown", [])


def test_an_unreadable_file_does_not_hide_a_fault(cli):
    DAMAGE["fifo"](saved(stalled(3, 2), Path("runs")) / RUN / "trace-0.jsonl")
    answer = cli("explain", "runs")
    assert answer.status == 1 and "trace-0.jsonl: it is not a regular file" in answer.out


def test_a_run_that_cannot_be_listed_is_not_passed_over(cli, monkeypatch):
    saved([*healthy(), *healthy(run=LATER)], Path("runs"))
    scandir = os.scandir

    def refuse(path):  # Permissions alone would not stop root.
        if str(path).endswith(LATER):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    answer = cli("explain", "runs")
    assert answer.status == 2 and f"cannot read runs/{LATER}" in answer.err


@pytest.mark.parametrize("folder", ["tmp", "tmp/safe-dist-private"])
def test_journals_are_read_from_the_released_place_and_a_private_folder(cli, folder):
    journals_in(Path(folder))
    assert cli("explain", "--json").json["run"] == SAMPLE_RUN
    assert "1 ended run" in cli("status").out


def links():
    for path in journals_in(Path("elsewhere")):
        Path("tmp", path.name).symlink_to(path.resolve())


def linked_folder():
    journals_in(Path("elsewhere"))
    Path("tmp/safe-dist-private").symlink_to(Path("elsewhere").resolve())


def fifos():
    for name in (f"safe_dist-{SAMPLE_RUN}-0.journal", "finding-1.json", "trace-0.jsonl"):
        os.mkfifo(Path("tmp", name))


def foreign_files():
    give_away(*journals_in(Path("tmp")))


def foreign_folder():
    give_away(journals_in(Path("tmp/safe-dist-private"))[0].parent)


@pytest.mark.parametrize("plant", [links, linked_folder, fifos, foreign_files, foreign_folder])
def test_what_a_stranger_could_plant_is_not_read(cli, plant):
    saved(healthy(), Path("safe_dist_reports"))
    plant()
    assert cli("explain", "--json").json["run"] == RUN
    assert cli("explain", "tmp").status == 2
    assert "ended run" not in cli("status").out


def test_a_colleagues_files_are_read_when_named(cli):
    give_away(*journals_in(Path("gathered")), *(named := journals_in(Path("tmp"))))
    assert cli("explain", "gathered").status == cli("explain", *named).status == 1


def test_the_default_paths_are_not_trusted_in_a_shared_folder(cli):
    saved(mismatched(3, 1), Path(".runs"))
    Path("safe_dist_reports").symlink_to(".runs")
    assert cli("explain").status == 1
    Path().chmod(0o1777)
    assert cli("explain").status == 2
    Path("safe_dist_timeline.html").symlink_to("precious")
    assert cli("timeline", ".runs").status == 2 and not Path("precious").exists()


def test_a_bare_command_finds_the_latest_run_below_the_current_folder(cli):
    assert "below this folder" in cli("explain").err
    for folder in (".git", "env/lib", "a/" * 8):
        saved(mismatched(3, 0, run="20270101-000000-aaaaaa"), Path(folder))
    Path("env/pyvenv.cfg").touch()
    Path("loop").symlink_to(".")
    saved(mismatched(3, 2, run="20250101-000000-aaaaaa"), Path("safe_dist_reports"))
    saved(mismatched(3, 1), Path("work_dirs/resnet/safe_dist_reports"))
    answer = cli("explain")
    assert "rank 1 called barrier" in answer.out and "20270101" not in answer.out
    assert f"found in work_dirs/resnet/safe_dist_reports/{RUN}" in answer.out
    assert cli("explain", "--run", "2025", "--json").json["culprits"] == [2]
    assert cli("timeline").status == 0


def test_a_data_set_does_not_use_up_the_search(cli, monkeypatch):
    monkeypatch.setattr(search, "_MAX_FOLDERS_SEARCHED", 20)
    for index in range(50):
        Path(f"data/train/{index}").mkdir(parents=True)
        Path(f"data/{index}").mkdir()
    saved(mismatched(3, 1), Path("work_dirs/resnet/safe_dist_reports"))
    assert cli("explain").status == 1


def test_the_latest_run_is_chosen_and_the_others_are_named(cli):
    later = (snapshot._replace(run=LATER) for snapshot in healthy(skew=5))
    saved([*stalled(2, 1), *later], Path("runs"))
    answer = cli("explain", "runs", "--json").json
    assert answer["run"] == LATER and f"other runs, for --run: {RUN}" in answer["text"]
    assert cli("explain", "runs", "--json", "--run", RUN).json["culprits"] == [1]
