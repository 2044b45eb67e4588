"""What the benchmarks share: options, a cache that makes them resumable, and result files."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from flax import serialization

from benchmarks import pages

# Pytrees have no static type, so these names only tell the reader.
Params: TypeAlias = Any
Samples: TypeAlias = Any


def parser(description: str | None, data: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    if data:
        result.add_argument("--data", type=Path, required=True, help="the data folder")
    result.add_argument(
        "--work", type=Path, default=Path("build/benchmarks"), help="where to keep finished steps"
    )
    result.add_argument("--quick", action="store_true", help="a smoke run, written under --work")
    return result


class Run:
    """One benchmark's folders. A quick run never touches a full run's files or the manual.

    With `in_manual=False`, a full run keeps its results under `--work` too.
    """

    def __init__(self, name: str, args: argparse.Namespace, *, in_manual: bool = True) -> None:
        self.name, self.quick = name, bool(args.quick)
        self.in_manual = in_manual and not self.quick
        self.work: Path = args.work / "quick" / name if self.quick else args.work / name
        self.results = pages.RESULTS if self.in_manual else self.work / "results"
        self.figures = pages.DOCS / "figures" if self.in_manual else self.results
        for folder in (self.work, self.results, self.figures):
            folder.mkdir(parents=True, exist_ok=True)

    def step(self, name: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, a tree of dicts, lists and arrays, or what it gave in an earlier run."""
        path = self.work / f"{name}.msgpack"
        if not path.exists():
            write_whole(path, serialization.msgpack_serialize(jax.device_get(compute())))
        return serialization.msgpack_restore(path.read_bytes())

    def table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Writes and prints a result table. A full run also puts it in its page of the manual."""
        text = markdown(rows)
        full_name = f"{self.name}_{name}"
        (self.results / f"{full_name}.md").write_text(text, encoding="utf-8")
        print(f"\n{name}\n{text}")
        if self.in_manual:
            pages.write({full_name: text}, pages.DOCS)

    def record(self, **settings: Any) -> None:
        """Writes the seeds and settings beside the tables, with the versions and the hardware."""
        packages = ("mcbn-jax", "jax", "jaxlib", "flax", "optax", "numpy")
        facts = {
            "hardware": hardware(),
            "versions": {"python": platform.python_version()}
            | {p: metadata.version(p) for p in packages},
            **settings,
        }
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items())
        (self.results / f"{self.name}_run.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def markdown(rows: Sequence[Mapping[str, Any]]) -> str:
    """A table with every column that any row has."""
    header = list(dict.fromkeys(column for row in rows for column in row))
    cells = [header, ["---"] * len(header), *([row.get(c, "") for c in header] for row in rows)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in cells)


def write_whole(path: Path, content: bytes) -> None:
    """An interrupted run leaves no half-written step behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def load(path: Path) -> dict[str, np.ndarray]:
    if not path.exists():
        raise SystemExit(f"{path} does not exist. benchmarks/README.md says how to build it.")
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def version(peer: str) -> str | None:
    """That of an optional package, or None without it."""
    try:
        return metadata.version(peer)
    except metadata.PackageNotFoundError:
        return None


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = f"{os.cpu_count()} cores of {names[0] if names else platform.processor()}"
    return cpu if jax.default_backend() == "cpu" else f"{jax.devices()[0].device_kind}, {cpu}"


def mean_and_error(values: Iterable[float], digits: int | None = None) -> str:
    """`mean ± standard error`, by default to two digits of the error."""
    array = np.array(list(values), float)
    mean, error = array.mean(), array.std(ddof=1) / np.sqrt(len(array))
    if abs(mean) >= 1e4:
        return f"{mean:.0e} ± {error:.0e}"
    if digits is None:
        digits = int(np.clip(1 - np.floor(np.log10(error + 1e-12)), 0, 4))
    return f"{mean:.{digits}f} ± {error:.{digits}f}"


def temporary_bytes(function: Callable[..., Any], *args: Any) -> int:
    """What XLA sets aside for a call, beyond its arguments and results."""
    analysis: Any = jax.jit(function).lower(*args).compile().memory_analysis()
    return int(analysis.temp_size_in_bytes)
