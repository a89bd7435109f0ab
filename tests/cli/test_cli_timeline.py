"""The timeline's data, and its page in a real browser."""

import html
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from cli_runs import mismatched, rank_of, saved, site

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\"><!--{{script}}"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,800 --dump-dom"
)
HOVER = """<script>
const row = rows.find((found) => found.lane.rank === %d);
const bar = row.lane.bars.at(-2);
canvas.dispatchEvent(new PointerEvent("pointermove", {
  clientX: xOf(bar.start + bar.length / 2),
  clientY: canvas.getBoundingClientRect().top + row.top + row.height / 2,
}));
</script>"""


def in_browser(page):
    """The document, once its scripts have run."""
    if not CHROMIUM:
        pytest.skip("needs chromium")
    Path("shown.html").write_text(page)
    line = [CHROMIUM, *FLAGS.split(), f"--user-data-dir={Path('profile').resolve()}"]
    line += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with subprocess.Popen(
        [*line, Path("shown.html").resolve().as_uri()],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,
    ) as browser:
        try:
            return browser.communicate(timeout=90)[0]
        except subprocess.TimeoutExpired:
            os.killpg(browser.pid, signal.SIGKILL)
            raise


def text_of(document, name):
    return html.unescape(re.search(rf'id="{name}"[^>]*>([^<]*)<', document)[1])


def test_the_page_needs_nothing_else(cli):
    answer = cli("timeline", saved(mismatched(3, 1, where=site(7, HOSTILE)), Path("runs")))
    page = Path("safe_dist_timeline.html").read_text()
    assert answer.status == 0 and "wrote safe_dist_timeline.html" in answer.out
    assert "http:" not in page and "https:" not in page and "<img" not in page
    assert page.count("</script>") == 2


def test_a_thousand_ranks_in_a_browser(cli):
    page = cli("timeline", saved(mismatched(1000, 617), Path("runs")), "-o", "-").out
    document = in_browser(page)
    assert "rank 617 called barrier" in text_of(document, "headline")
    assert "#21 of the default group" in text_of(document, "marks")
    assert re.search(r'<canvas[^>]* width="\d{3}', document)


def test_hovering_shows_the_call_site_as_text(cli):
    ranks = mismatched(3, 1, where=site(7, HOSTILE), note=HOSTILE)
    page = cli("timeline", saved(ranks, Path("runs")), "-o", "-").out
    # The policy would block the test's own script, and would hide a fault in the escaping.
    document = in_browser(page.replace("Content-Security-Policy", "off") + HOVER % 1)
    tip = text_of(document, "tip")
    assert "rank 1" in tip and f"train.py:7  in main  {HOSTILE}" in tip
    assert HOSTILE in text_of(document, "report") and "<img" not in document


def test_perfetto_slices_nest_on_one_corrected_clock(cli):
    near, far = rank_of(0, 2), rank_of(1, 2, host="far", skew=500)
    overlapping = near.history[0]._replace(ended=near.history[1].started + 0.001)
    saved([near._replace(history=(overlapping, *near.history[1:])), far], Path("runs"))
    events = cli("timeline", "runs", "--json").json["traceEvents"]
    calls = [event for event in events if event["name"] == "all_reduce"]
    assert len(calls) == 40 and max(call["ts"] for call in calls) < 3e6
    ends = {}
    for call in calls:
        assert call["ts"] >= ends.get((call["pid"], call["tid"]), 0)
        ends[call["pid"], call["tid"]] = call["ts"] + call["dur"]
