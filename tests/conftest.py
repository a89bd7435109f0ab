import pytest

# These run no job, and only compute.
PATIENT_FOLDERS = ("diagnose", "logs", "model")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, one worker gets all the tests that keep a processor busy.

    The others mostly wait, so they can share what is left and still meet their short timeouts.
    """
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if item.get_closest_marker("patient") or item.path.parent.name in PATIENT_FOLDERS:
                item.add_marker(pytest.mark.xdist_group("patient"))
