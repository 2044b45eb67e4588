import pytest

from tests.helpers import ROOT, benchmark


@pytest.mark.torch
@pytest.mark.parametrize(("name", "row"), [("classifiers", "of five"), ("linearized", "thinned")])
def test_quick_mode_writes_every_committed_table(name, row, tmp_path):
    printed = benchmark(name, "--work", tmp_path, "--data", ".")
    written = {path.name for path in tmp_path.glob(f"quick/{name}/results/*")}
    assert written == {path.name for path in ROOT.glob(f"benchmarks/results/{name}_*")}
    assert row in printed and "nan" not in printed
