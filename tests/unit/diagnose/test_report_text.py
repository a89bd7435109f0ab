"""Short forms of a report come from its data, and that data stays out of the public finding."""

import copy
import dataclasses
import pickle

from safe_dist._model.finding import Diagnosis, Entry, Finding
from safe_dist._report.text import fix_line, gist, render

FIX = "make every rank issue the same calls " * 5 + "in one order"
DIAGNOSIS = Diagnosis("deadlock", (1,), "a cycle", "context", (Entry("evidence"),), "why", FIX)


def test_the_gist_leaves_out_the_evidence_and_the_fix_is_one_line():
    finding = render(DIAGNOSIS, saved="a folder\n\nwith a blank line")
    assert gist(finding).startswith("safe-dist: error[deadlock]: a cycle\n  why:   why\n  fix: ")
    assert "evidence" not in gist(finding) and gist(finding).endswith("with a blank line")
    assert fix_line(finding) == f"  fix: {FIX}\n"
    assert fix_line(render(DIAGNOSIS._replace(fix=""))) == ""


def test_a_rendered_finding_pickles_like_one_made_from_its_fields():
    finding = render(DIAGNOSIS)
    plain = Finding(**vars(finding))
    assert vars(finding) == dataclasses.asdict(finding)
    assert pickle.dumps(finding) == pickle.dumps(plain)
    assert copy.deepcopy(finding) == finding
    assert gist(pickle.loads(pickle.dumps(finding))) == finding.text
