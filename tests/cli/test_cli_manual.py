"""Run as a script, this rewrites docs/findings.md."""

import re
from pathlib import Path

from safe_dist._report import manual

ROOT = Path(__file__).parents[2]
DOCUMENT = ROOT / "docs" / "findings.md"


def test_the_document_is_up_to_date():
    assert DOCUMENT.read_text() == manual.as_markdown(), f"run: python {__file__}"


def test_the_manual_has_exactly_the_codes_that_the_rules_give():
    source = "".join(path.read_text() for path in (ROOT / "safe_dist/_diagnose").glob("*.py"))
    given = re.findall(r'(?:Diagnosis\(\s*|^CODE = |^MISMATCH = )"([a-z-]+)"', source, re.MULTILINE)
    assert set(given) <= manual.PAGES.keys()
    assert [code for code in manual.PAGES if f'"{code}"' not in source] == []


def test_every_code_has_its_entry(cli):
    for code, page in manual.PAGES.items():
        answer = cli("explain", code)
        assert answer.status == 0 and page.meaning in answer.words and page.fix in answer.words
    assert cli("--json", "explain", "non-finite").json["severity"] == "warning"


if __name__ == "__main__":
    DOCUMENT.write_text(manual.as_markdown())
