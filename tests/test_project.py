"""What importing the package loads, and who may use its private parts."""

import re

import pytest

from tests.helpers import ROOT, python

FRAMEWORKS = {"flax", "haiku", "equinox", "keras"}


def test_benchmarks_and_notebooks_use_the_public_api():
    paths = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    assert len(paths) > 10
    # It runs the watch's own recursion on millions of p-values, which `observe` does not take.
    paths.remove(ROOT / "benchmarks/shift/watching.py")
    for path in paths:
        assert not re.search(
            r"mcbn(_jax)?(\.\w+)*(\.| import )_", path.read_text(encoding="utf-8")
        ), path


@pytest.mark.subprocess
def test_importing_loads_no_optional_package():
    loaded = python("-c", "import sys, mcbn_jax; print(*sys.modules)").split()
    assert "mcbn_jax.plot" in loaded
    assert not (FRAMEWORKS | {"matplotlib", "optax", "pandas", "sklearn", "torch"}) & set(loaded)
