"""Runs the examples of the README, the manual and the docstrings, and checks the API index."""

import doctest
import importlib
import inspect
import re

import jax
import jax.numpy as jnp
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, ROOT, normal

pytestmark = [
    pytest.mark.usefixtures("rank_promotion"),
    pytest.mark.filterwarnings("error:The draws disagree"),  # These models trained on their data.
]
NEED_TORCH = ("pytorch", "onnx")
TESTED_ELSEWHERE = ("index", "downloaded")  # By `started`, and with its benchmark.


def blocks(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.M | re.S)


def run(path, names):
    for number, block in enumerate(blocks(path), 1):
        exec(compile(block, f"{path.name}, example {number}", "exec"), names)
    return names


@pytest.fixture(scope="module")
def started():
    """The names that the first page defines, and that the other pages build on."""
    with jax.numpy_rank_promotion("allow"):
        return run(ROOT / "docs" / "index.md", {"__name__": "index"})


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_readme_runs_as_pasted():
    names = run(ROOT / "README.md", {})
    assert 0.85 < mcbn.metrics.coverage((names["low"], names["high"]), names["y_test"]) < 0.95
    report = names["predictor"].report
    rmse = mcbn.metrics.rmse(names["predictor"].predict(names["x_test"]), names["y_test"])
    assert report.verdict == "helps" and 0.4 < rmse / report.comparison["rmse"].other < 0.6


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.torch] * (page.stem in NEED_TORCH))
        for page in sorted(ROOT.glob("docs/**/*.md"))
        if blocks(page) and page.stem not in TESTED_ELSEWHERE
    ],
)
def test_the_manual(path, started):
    assert set(run(path, dict(started))) > set(started)


def test_the_docstrings(monkeypatch):
    monkeypatch.setattr(mcbn.from_torch, "__doc__", None)  # The next test runs its example.
    model, x = mcbn.models.MLP(), normal(100, 3)
    net, params = mcbn.from_linen(model), model.init(KEY, x)
    stats = mcbn.sample_stats(KEY, net, params, x, batch_size=32, num_samples=20)
    names = {"jax": jax, "jnp": jnp, "mcbn": mcbn, "net": net, "params": params, "stats": stats}
    # `walk_packages` would import PyTorch's adapter, which has no examples, and so PyTorch.
    files = [path.relative_to(ROOT) for path in sorted(ROOT.glob("mcbn_jax/**/*.py"))]
    modules = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in files]
    results = [
        doctest.testmod(
            importlib.import_module(module),
            globs=names | {"x_train": x, "x_test": x[:5]},
        )
        for module in modules
        if "._torch" not in module
    ]
    assert sum(result.attempted for result in results) > 40
    assert not any(result.failed for result in results)


@pytest.mark.torch
def test_the_docstring_of_from_torch():
    (example,) = doctest.DocTestFinder().find(mcbn.from_torch, globs={"jnp": jnp, "mcbn": mcbn})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


def public_names():
    """Every public object by its name under `mcbn`, with the members of each namespace."""
    found = {name: getattr(mcbn, name) for name in [*mcbn.__all__, "models", "training"]}
    namespaces = {name: value for name, value in found.items() if inspect.ismodule(value)}
    for prefix, module in namespaces.items():
        found |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return found


def test_the_api_index_lists_each_public_name_and_no_other():
    page = (ROOT / "docs" / "reference" / "api.md").read_text(encoding="utf-8")
    listed = set()
    for first, rest in re.findall(r"^\| (.*?) \|(.*)", page, re.M):
        namespace = re.findall(r"`(\w+)`", first)
        listed |= {".".join([*namespace, name]) for name in re.findall(r"`(\w+)`", rest)}
        listed |= set(namespace)
    assert listed == set(public_names())


def test_every_public_name_has_a_docstring_for_the_reference():
    assert [name for name, value in public_names().items() if not value.__doc__] == []


def public_functions():
    for name, value in public_names().items():
        if inspect.isfunction(value):
            yield name, value
        elif inspect.isclass(value) and value.__module__.startswith("mcbn_jax"):
            methods = inspect.getmembers(value, inspect.isfunction)
            ours = [(n, f) for n, f in methods if f.__module__.startswith("mcbn_jax")]
            yield from ((f"{name}.{n}", f) for n, f in ours if n[0] != "_")


def test_every_public_function_says_what_it_takes_and_returns():
    missing = []
    for name, function in public_functions():
        doc, signature = inspect.getdoc(function) or "", inspect.signature(function)
        described = set(re.findall(r"^ +\**(\w+):", doc, re.M)) | {"self"}
        missing += [f"{name}({each})" for each in signature.parameters if each not in described]
        if signature.return_annotation is not None and not re.search("Returns:|Yields:", doc):
            missing.append(f"{name}: Returns")
    assert missing == []
