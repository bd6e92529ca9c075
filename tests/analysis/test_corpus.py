"""Thirty programs in the style of course and competition notebooks, written without sight of the code.

A model wrote them and their data, and `truth.json` is model-labelled.
"""

import json
from pathlib import Path

import pytest

from tensorkit import audit_script

CORPUS = Path(__file__).parent / "corpus"
PROGRAMS = json.loads((CORPUS / "truth.json").read_text(encoding="utf-8"))["programs"]
# These fit in plain NumPy or with `lightgbm.train`, where an audit sees no fit.
UNSEEN = {"09_ridge.py", "12_valuation.ipynb", "25_logistic.ipynb", "30_centroids.py"}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_leak_is_missed_and_no_honest_program_is_accused(name, monkeypatch):
    monkeypatch.chdir(CORPUS)
    report = audit_script(name)
    right = "violated" if PROGRAMS[name]["leaks"] else "not_observed"
    assert report.verdict == ("inconclusive" if name in UNSEEN else right), report
