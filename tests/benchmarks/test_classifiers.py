import pytest

from tests.helpers import ROOT, python


@pytest.mark.subprocess
@pytest.mark.torch
def test_quick_mode_writes_every_committed_table(tmp_path):
    printed = python("-m", "benchmarks.classifiers", "--quick", "--work", tmp_path, "--data", ".")
    written = {path.name for path in tmp_path.glob("quick/classifiers/results/*")}
    assert written == {path.name for path in ROOT.glob("benchmarks/results/classifiers_*")}
    assert "ensemble of five" in printed and "nan" not in printed
