"""`safe-dist timeline`: write a self-contained HTML page, or a trace for Perfetto."""

import base64
import hashlib
from argparse import Namespace
from importlib import resources
from pathlib import Path

from safe_dist._cli import selection
from safe_dist._cli.terminal import OK, InputError, show
from safe_dist._diagnose.job import Job
from safe_dist._diagnose.wording.phrases import plural
from safe_dist._explain.runs.account import account_of
from safe_dist._explain.runs.perfetto import trace_events
from safe_dist._explain.runs.timeline import lay_out
from safe_dist._explain.trust import is_untrusted
from safe_dist._log import printable
from safe_dist._model.codec import dumps
from safe_dist._report.calls import one_line
from safe_dist._report.text import headline

DEFAULT_PAGE = "safe_dist_timeline.html"


def _page(data: object) -> str:
    """Return the HTML page with its script and `data` inlined."""
    assets = resources.files("safe_dist._cli")
    script = assets.joinpath("timeline.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        assets.joinpath("timeline.html")
        .read_text(encoding="utf-8")
        .replace("{{digest}}", digest)
        .replace("{{script}}", script)
        # Last, and with no `<`, so that users' text is never taken for a field or a tag.
        .replace("{{data}}", dumps(data).replace("<", "\\u003c"))
    )


def timeline(options: Namespace) -> int:
    """Run `safe-dist timeline`, and return the exit status."""
    run, other_runs = selection.choose_run(options.what, options.run)
    if not run.saved.snapshots:
        raise InputError("; ".join([f"run {run.name} has no trace to draw", *run.problems[:3]]))
    account = account_of(run)
    marks = account.marks(Job(run.saved.at_the_end()))
    drawing = lay_out(run.saved, marks, set(account.reports[0].culprits))
    notes = list(account.notes)
    if drawing.left_out:
        notes.append(f"left out: {plural(drawing.left_out, 'older call')}")
    if options.json:
        content = dumps(trace_events(drawing))
    else:
        content = _page(
            {
                "headline": one_line(headline(account.reports[0])),
                "report": printable("\n\n".join(report.text for report in account.reports)),
                "notes": list(map(one_line, notes)),
                "marks": [one_line(f"#{m.position} of {m.group}: {m.kind}") for m in marks[:3]],
                "kinds": drawing.kinds,
                "lanes": drawing.lanes,
                "links": drawing.links,
            }
        )
    output = options.output or ("-" if options.json else DEFAULT_PAGE)
    if output == "-":
        print(content, flush=True)
        return OK
    if not options.output and is_untrusted(Path(output)):
        raise InputError(f"{output} in this shared folder is not a file of yours; give -o FILE")
    try:
        Path(output).write_text(content + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
    show("\n".join([f"wrote {output}", *(f"note: {one_line(n)}" for n in notes + other_runs)]))
    return OK
