import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Two lanes under xdist, so that jobs with short timeouts never run beside each other."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            lane = "patient" if item.get_closest_marker("patient") else "timed"
            item.add_marker(pytest.mark.xdist_group(lane))
