"""This module lays out the manual of findings, for the terminal and as docs/findings.md."""

import json
import textwrap

from safe_dist._model.codes import CODES, EXPLAIN_CODES, JOB_CODES, Code

_WIDTH = 100
_INTRODUCTION = """\
<!-- Made from safe_dist/_model/codes.py by `python tests/unit/cli/test_cli_manual.py`. -->

# Findings

Every report begins with a code, and `safe-dist explain CODE` prints that code's entry from this
page. An error stops the job, unless `on_error` says otherwise. After a warning the job goes on.
The tables give the usual value of [`retry`](formats.md#finding-njson).
"""
_EXPLAIN_ONLY = """
Only `safe-dist explain` gives the following, as the `code` of its JSON, for a [log](logs.md) or a
[saved run](cli.md#explain). A note is no finding.
"""


def _wrap(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _body(code: Code, indent: str, emphasis: str) -> str:
    causes = (_wrap(cause, f"{indent}- ", f"{indent}  ") for cause in code.causes)
    return "\n\n".join(
        [
            _wrap(code.meaning, indent, indent),
            f"{indent}{emphasis}Usual causes:{emphasis}",
            "\n".join(causes),
            _wrap(f"{emphasis}Fix:{emphasis} {code.fix}", indent, indent),
        ]
    )


def as_text(code: Code) -> str:
    return f"{code.severity}[{code.name}]: {code.summary}\n\n{_body(code, '  ', '')}"


def _index(codes: tuple[Code, ...]) -> str:
    rows = (
        f"| [`{c.name}`](#{c.name}) | {c.severity} | {json.dumps(c.retry)} | {c.summary} |"
        for c in codes
    )
    return "\n".join(["| Code | Severity | `retry` | Means |", "|---|---|---|---|", *rows])


def as_markdown() -> str:
    indexes = _index(JOB_CODES), _EXPLAIN_ONLY, _index(EXPLAIN_CODES)
    sections = (f"## {name}\n\n{_body(code, '', '**')}\n" for name, code in CODES.items())
    return "\n".join([_INTRODUCTION, *indexes, "", *sections])
