"""The package's layering, what importing it loads, and what it makes public."""

import ast
import importlib
import re

import pytest

import mcbn_jax as mcbn
from mcbn_jax._errors import require
from tests.helpers import ROOT, python

# A module may import from its own line and those below it.
LAYERS = [
    "demo plot storage",
    "models training",
    "tau prior calibration conformal thinning",
    "metrics _fitting",
    "sampling kernel streaming _standard_error _capture _passes _subsets",
    "adapters",
    "network likelihoods predictions _densities _display _errors _inputs _memory _mesh _moments "
    "_compile _probe _outputs _predictive _program _pytree _targets _tiling",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
FRAMEWORKS = {"flax", "haiku", "equinox", "keras"}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_and_only_adapters_know_frameworks():
    package = ROOT / "mcbn_jax"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        name = path.relative_to(package).parts[0].removesuffix(".py")
        for top, *rest in imports(path.read_text(encoding="utf-8")):
            if top == "mcbn_jax":
                assert DEPTH[rest[0] if rest else "demo"] >= DEPTH[name], (path, rest)
            assert top not in FRAMEWORKS or name in ("adapters", "models"), (path, top)


def test_benchmarks_and_notebooks_use_the_public_api():
    paths = [*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    assert len(paths) > 10
    for path in paths:
        assert not re.search(
            r"mcbn(_jax)?(\.\w+)*(\.| import )_", path.read_text(encoding="utf-8")
        ), path


def test_importing_loads_no_optional_package():
    loaded = python("-c", "import sys, mcbn_jax; print(*sys.modules)").split()
    assert "mcbn_jax.plot" in loaded
    assert not (FRAMEWORKS | {"matplotlib", "optax", "pandas", "sklearn", "torch"}) & set(loaded)


def test_a_missing_extra_is_named():
    with pytest.raises(ImportError, match=r"pip install '\.\[plot\]'"):
        require("no_such_package.pyplot", "plot")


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
