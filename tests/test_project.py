"""What importing the package loads, and what it makes public."""

import importlib
import re

import pytest

import mcbn_jax as mcbn
from tests.helpers import ROOT, python

FRAMEWORKS = {"flax", "haiku", "equinox", "keras"}


def test_benchmarks_and_notebooks_use_the_public_api():
    paths = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    assert len(paths) > 10
    for path in paths:
        assert not re.search(
            r"mcbn(_jax)?(\.\w+)*(\.| import )_", path.read_text(encoding="utf-8")
        ), path


@pytest.mark.subprocess
def test_importing_loads_no_optional_package():
    loaded = python("-c", "import sys, mcbn_jax; print(*sys.modules)").split()
    assert "mcbn_jax.plot" in loaded
    assert not (FRAMEWORKS | {"matplotlib", "optax", "pandas", "sklearn", "torch"}) & set(loaded)


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in [*mcbn.__all__, "models", "training"]:
        assert f"::: mcbn_jax.{name}\n" in reference
    for namespace in (
        "calibration",
        "conformal",
        "metrics",
        "models",
        "plot",
        "prior",
        "tau",
        "training",
    ):
        module = importlib.import_module(f"mcbn_jax.{namespace}")
        assert all(getattr(module, name).__doc__ for name in module.__all__)
