"""The line that runs in every interpreter, and the wheel that carries it."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from jobs import clean_environment

ROOT = Path(__file__).parents[2]
OURS = "sorted(m for m in sys.modules if 'safe_dist' in m)"
FINDERS = "sum(type(f).__module__ == '_safe_dist_boot' for f in sys.meta_path)"


def python(code, executable=sys.executable, **env):
    """Everything that it prints. Isolated, so that the working folder is not on its path."""
    done = subprocess.run(
        [executable, "-I", "-c", f"import sys\n{code}"],
        env=clean_environment() | env,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    return (done.stdout + done.stderr).strip()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing from either one shows."""
    pytest.importorskip("hatchling")
    from hatchling.builders.sdist import SdistBuilder
    from hatchling.builders.wheel import WheelBuilder

    folder = tmp_path_factory.mktemp("dist")
    (source,) = SdistBuilder(str(ROOT)).build(directory=str(folder))
    subprocess.run(["tar", "-xf", source, "--strip-components=1"], cwd=folder, check=True)
    (wheel,) = WheelBuilder(str(folder)).build(directory=str(folder), versions=["standard"])
    return wheel


@pytest.fixture
def bare(wheel, tmp_path):
    """An environment with the wheel and nothing else, not even torch."""
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path)}))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(packages)
    return tmp_path / "bin" / "python", packages


def test_the_wheel_carries_the_adapters_and_the_line_loads_one_module(bare):
    executable, packages = bare
    for package in ("safe_dist", "safe_dist_mmengine", "safe_dist_accelerate"):
        assert (packages / package / "py.typed").exists()
    for switch, finders in (("", 1), ("1", 1), ("0", 0), ("off", 0)):
        assert python(f"print({FINDERS})", executable, SAFE_DIST=switch) == str(finders)
    loaded = set(python("print(*sys.modules)", executable, SAFE_DIST="1").split())
    (packages / "safe_dist.pth").unlink()
    assert loaded - set(python("print(*sys.modules)", executable).split()) == {"_safe_dist_boot"}


def test_a_damaged_installation_does_not_disturb_the_interpreter(bare):
    executable, packages = bare
    boot = packages / "_safe_dist_boot.py"
    for damage in (lambda: boot.write_text("def half a file"), boot.unlink):
        damage()
        assert python("print('fine')", executable, SAFE_DIST="1") == "fine"


def test_an_accelerate_that_cannot_be_adapted_still_imports(bare):
    executable, packages = bare
    (packages / "accelerate").mkdir()
    (packages / "accelerate" / "state.py").write_text("changed = True")
    code = "import accelerate.state as m; print(m.changed, type(m.__spec__.loader).__name__)"
    output = python(code, executable, SAFE_DIST="1")
    assert output.startswith("True SourceFileLoader\nsafe-dist: accelerate.state cannot be adapted")


def test_a_launcher_never_loads_safe_dist_and_a_wrong_variable_fails_before_connecting():
    code = f"""
import torch.distributed.run
print({OURS})
try:
    torch.distributed.init_process_group("gloo")
except ValueError as error:
    print(error)
"""
    loaded, complaint = python(code, SAFE_DIST="1", SAFE_DIST_TIMEOUT="soon").splitlines()
    assert loaded == "['_safe_dist_boot']"
    assert "SAFE_DIST_TIMEOUT='soon' is not a duration" in complaint
