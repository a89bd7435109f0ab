import pytest

from safe_dist._explain.logs import read_logs


@pytest.fixture
def read(tmp_path):
    """Read logs given as text or bytes, one file each."""

    def read(*logs):
        paths = []
        for index, log in enumerate(logs):
            path = tmp_path / f"{index}.log"
            path.write_bytes(log.encode() if isinstance(log, str) else log)
            paths.append(str(path))
        return read_logs(paths)

    return read
