import json
import tempfile
from typing import NamedTuple

import pytest

from safe_dist._cli.main import main


class Answer(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        return " ".join(self.out.split())


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder, with a temporary folder that holds no job's journal."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SAFE_DIST_REPORT_DIR", raising=False)

    def run(*arguments, tmpdir=tmp_path / "tmp"):
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "tempdir", str(tmpdir))
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as stop:
                status = stop.code
        return Answer(status, *capsys.readouterr())

    return run
