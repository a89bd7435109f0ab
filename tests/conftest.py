import os

import pytest
import taps
from cli_fixture import cli  # noqa: F401

# These run no job, and only compute.
PATIENT_FOLDERS = ("diagnose", "logs", "model")


def pytest_addoption(parser):
    parser.addoption(
        "--tap",
        choices=("python", "compiled"),
        default="python",
        help="the tap of every job that does not choose its own",
    )


def pytest_configure(config):
    """xdist's workers inherit the variable."""
    if not hasattr(config, "workerinput"):
        compiled = config.getoption("tap") == "compiled"
        home = taps.build().parents[1] if compiled else taps.WITHOUT_A_BUILD
        os.environ["XDG_CACHE_HOME"] = str(home)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, one worker gets all the tests that keep a processor busy.

    The others mostly wait, so they can share what is left and still meet their short timeouts.
    """
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if item.get_closest_marker("patient") or item.path.parent.name in PATIENT_FOLDERS:
                item.add_marker(pytest.mark.xdist_group("patient"))
