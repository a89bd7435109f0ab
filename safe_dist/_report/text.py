"""This module lays out a diagnosis as the user reads it."""

import re
import textwrap
from datetime import datetime, timezone

from safe_dist._log import printable
from safe_dist._model.calls import Frame
from safe_dist._model.finding import Diagnosis, Finding
from safe_dist._model.places import place

_WIDTH = 110
_FRAMES_SHOWN = 6


def frame_lines(frames: tuple[Frame, ...]) -> list[str]:
    places = max((len(place(frame)) for frame in frames), default=0)
    functions = max((len(frame.function) for frame in frames), default=0)
    return [
        f"    {place(f):<{places}}  in {f.function:<{functions}}  {f.text}".rstrip() for f in frames
    ]


def _labelled(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=f"  {label + ':':<7}",
        subsequent_indent=" " * 9,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _iso(when: float) -> str:
    try:
        return datetime.fromtimestamp(when, timezone.utc).isoformat(timespec="seconds")
    except (OverflowError, OSError, ValueError):  # A damaged trace can hold any number.
        return ""


def render(diagnosis: Diagnosis, saved: str = "", when: float = 0.0) -> Finding:
    summary = printable(diagnosis.summary.replace("\n", " "))
    lines = [f"safe-dist: {diagnosis.severity}[{diagnosis.code}]: {summary}"]
    if diagnosis.context:
        lines.append(f"  {diagnosis.context}")
    if diagnosis.entries:
        lines.append("")
    shown = _FRAMES_SHOWN if len(diagnosis.entries) <= 4 else _FRAMES_SHOWN // 2
    for entry in diagnosis.entries:
        lines.append("  " + entry.heading.replace("\n", "\n      "))
        lines += [f"    {line}" for line in entry.lines]
        lines += frame_lines(entry.frames[:shown])
    lines += ["", *_labelled("why", diagnosis.why), *_labelled("fix", diagnosis.fix)]
    if saved:
        lines.append(f"  saved: {saved}")
    text = printable("\n".join(lines))
    return Finding(
        code=diagnosis.code,
        severity=diagnosis.severity,
        culprits=list(diagnosis.culprits),
        summary=summary,
        text=text,
        hosts=list(diagnosis.hosts),
        time=_iso(when) if when else "",
        step=diagnosis.step,
        retry=diagnosis.retry,
    )


def gist(finding: Finding) -> str:
    """This is the report without its evidence."""
    headline, _, rest = finding.text.partition("\n")
    return headline + "\n" + rest.rpartition("\n\n")[2].strip("\n")


def fix_line(finding: Finding) -> str:
    """This is the report's fix on one whole line, or nothing if it has none."""
    fix = re.search(r"^  fix: (.*(\n {9}.*)*)", gist(finding), re.MULTILINE)
    return f"  fix: {' '.join(fix[1].split())}\n" if fix else ""
