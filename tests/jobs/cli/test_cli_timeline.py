"""The timeline's data, and its page in a real browser."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from browser import Browser
from cli_exports import HOSTILE, exchanging, flows
from cli_runs import mismatched, saved, site
from jobs import run

CTRL = 2


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as opened:
        yield opened


def hover(browser, rank, index):
    """This moves the mouse to the middle of a bar, and returns the text that appears."""
    browser.mouse(
        "mouseMoved",
        *browser.value(f"""{{
            const row = rows.find((found) => found.lane.rank === {rank});
            const bar = row.lane.bars.at({index}), [y, height] = band(row, bar);
            [xOf(bar.start + bar.length / 2), canvas.getBoundingClientRect().top + y + height / 2]
        }}"""),
    )
    return browser.text("tip")


def test_a_thousand_ranks_in_a_browser(cli, browser):
    browser.open(cli("timeline", saved(mismatched(1000, 617), Path("runs")), "-o", "-").out)
    assert "rank 617 called barrier" in browser.text("headline")
    assert "#21 of the default group" in browser.text("marks")
    assert hover(browser, 617, -2).startswith("rank 617 (")


def test_hovering_shows_the_call_site_as_text(cli, browser):
    ranks = [
        rank._replace(history=tuple(call._replace(serves=HOSTILE) for call in rank.history))
        for rank in mismatched(3, 1, where=site(7, HOSTILE), note=HOSTILE)
    ]
    page = cli("timeline", saved(ranks, Path("runs")), "-o", "-").out
    # The policy would hide a fault in the escaping.
    browser.open(page.replace("Content-Security-Policy", "off"))
    tip = hover(browser, 1, -2)
    assert "rank 1" in tip and f"train.py:7  in main  {HOSTILE}" in tip and f"for {HOSTILE}" in tip
    assert HOSTILE in browser.text("report") and browser.value("document.images.length") == 0


def test_pan_and_zoom(cli, browser):
    def picture():
        return browser.value("canvas.toDataURL()")

    browser.open(cli("timeline", saved(mismatched(3, 1), Path("runs")), "-o", "-").out)
    opening = picture()
    held, span, y = browser.value("[timeAt(600), span, canvas.getBoundingClientRect().top + 50]")
    # The drag ends above the canvas, and the move after it must not pan.
    browser.mouse("mousePressed", 600, y, button="left", buttons=1, clickCount=1)
    browser.mouse("mouseMoved", 500, y, button="left", buttons=1)
    browser.mouse("mouseMoved", 400, 5, button="left", buttons=1)
    browser.mouse("mouseReleased", 400, 5, button="left", clickCount=1)
    browser.mouse("mouseMoved", 900, y)
    assert browser.value("[timeAt(400), span]") == pytest.approx([held, span])
    assert picture() != opening

    browser.mouse("mouseWheel", 400, y, deltaX=0, deltaY=-100)
    assert browser.value("span") == pytest.approx(span)
    browser.mouse("mouseWheel", 400, y, deltaX=0, deltaY=-100, modifiers=CTRL)
    assert browser.value("span") < 0.7 * span
    browser.value("for (let i = 0; i < 40; i++) zoom(0.6, 400)")
    assert browser.value("[timeAt(400), span]") == pytest.approx([held, 20])

    browser.click("whole")
    start, whole, total = browser.value("[from, span, total]")
    assert start <= 0 and start + whole >= total
    browser.click("in")
    assert browser.value("[from, span]") == pytest.approx([start + whole / 4, whole / 2])
    browser.click("out")
    assert browser.value("[from, span]") == pytest.approx([start, whole])
    browser.click("focus")
    assert picture() == opening


def by_hand(rank):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for _ in range(2):
        for size in (1, 2):
            if rank > 0:
                dist.recv(torch.ones(size), rank - 1)
            if rank < 2:
                dist.send(torch.ones(size), rank + 1)
        optimizer.step()


def test_a_pipeline_written_by_hand(cli, browser):
    folder = run(by_hand, 3, keep_trace=True).folder
    events = cli("timeline", folder, "--json").json["traceEvents"]
    assert flows(events) == [
        [(r, f"send float32[{n}] to rank {r + 1}"), (r + 1, f"recv float32[{n}] from rank {r}")]
        for r in (0, 1)
        for n in (1, 1, 2, 2)
    ]
    marks = [(event["pid"] - 1, event["name"]) for event in events if event["ph"] == "i"]
    assert marks == [(rank, f"optimizer step {step}") for rank in range(3) for step in (1, 2)]
    browser.open(cli("timeline", folder, "-o", "-").out)
    browser.click("whole")
    assert browser.value("linkLines(rows).length") == 8
    browser.value(
        "{ const bar = lanes[2].bars[2]; look(bar.start - 50, bar.start + bar.length + 50) }"
    )
    unlit = browser.value("canvas.toDataURL()")
    tip = hover(browser, 2, 2)
    assert "after optimizer step 1" in tip and "sent by rank 1" in tip
    assert browser.value("canvas.toDataURL()") != unlit


def test_stages_are_named(cli, browser):
    first = exchanging(0, "send", 1, "pipeline stage 0, micro-batch 3")
    later = first.history[0]._replace(serves="pipeline stage 2")
    first = first._replace(history=(later, *first.history[1:]))
    saved([first, exchanging(1, "recv", 0, "pipeline stage 1, micro-batch 3")], Path("runs"))
    assert "rank 1, stage 1 (" in cli("timeline", "runs", "--json").out
    browser.open(cli("timeline", "runs", "-o", "-").out)
    tip = hover(browser, 0, 1)
    assert tip.startswith("rank 0, stages 0, 2 (") and "micro-batch 3" in tip
    assert "received by rank 1, stage 1" in tip


def one_forward_one_backward(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(torch.nn.Linear(2, 2), rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    batch = torch.ones(4, 2)
    schedule.step(*[batch] * (rank == 0), target=batch if rank else None)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="a stage needs example inputs before that")
def test_the_stages_of_a_real_schedule_are_named(cli, browser):
    folder = run(one_forward_one_backward, 2, keep_trace=True).folder
    assert "rank 1, stage 1 (" in cli("timeline", folder, "--json").out
    browser.open(cli("timeline", folder, "-o", "-").out)
    browser.value("{ const { start, length } = lanes[0].bars.at(-1); look(start, start + length) }")
    tip = hover(browser, 0, -1)
    assert tip.startswith("rank 0, stage 0 (") and "micro-batch 1, backward" in tip
    assert "sent by rank 1, stage 1" in tip
