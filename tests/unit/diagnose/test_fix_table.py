"""Each entry of the table of fixes has a test module that applies it."""

from pathlib import Path

from safe_dist._diagnose.wording import fixes


def test_every_framework_has_its_fixes_applied():
    modules = (Path(__file__).parents[2] / "jobs" / "frameworks").glob("test_*_fixes.py")
    source = "".join(path.read_text() for path in modules)
    assert [name for name in fixes.FRAMEWORKS if f'"{name}"' not in source] == []


def test_every_remedy_has_plain_words():
    assert all(known.remedies.keys() <= fixes.PYTORCH.keys() for known in fixes.FRAMEWORKS.values())
