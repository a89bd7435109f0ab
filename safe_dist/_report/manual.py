"""The manual of findings, for the terminal and as docs/findings.md."""

import textwrap

from safe_dist._report.manual_pages import ALL, Page

PAGES = {page.code: page for page in ALL}
_WIDTH = 100
_INTRODUCTION = """\
<!-- Made from safe_dist/_report/manual_pages.py by `python tests/cli/test_cli_manual.py`. -->

# Findings

Every report begins with a code, and `safe-dist explain CODE` prints that code's entry from this
page. An error stops the job, unless `on_error` says otherwise. After a warning the job goes on.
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


def _body(page: Page, indent: str, emphasis: str) -> str:
    causes = (_wrap(cause, f"{indent}- ", f"{indent}  ") for cause in page.causes)
    return "\n\n".join(
        [
            _wrap(page.meaning, indent, indent),
            f"{indent}{emphasis}Usual causes:{emphasis}",
            "\n".join(causes),
            _wrap(f"{emphasis}Fix:{emphasis} {page.fix}", indent, indent),
        ]
    )


def as_text(page: Page) -> str:
    return f"{page.severity}[{page.code}]: {page.summary}\n\n{_body(page, '  ', '')}"


def as_markdown() -> str:
    index = ["| Code | Severity | Means |", "|---|---|---|"]
    index += [f"| [`{p.code}`](#{p.code}) | {p.severity} | {p.summary} |" for p in ALL]
    sections = (f"## {page.code}\n\n{_body(page, '', '**')}\n" for page in ALL)
    return "\n".join([_INTRODUCTION, *index, "", *sections])
