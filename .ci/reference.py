"""A mkdocs hook that adds the full API reference and the result tables to the built site.

The reference is only mkdocstrings directives, which a git host cannot render, so it is not in
`docs/`. The pages link the tables in `benchmarks/results/`, which a git host shows as they are.
"""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import mcbn_jax

RESULTS = Path(__file__).parent.parent / "benchmarks" / "results"

# These load on first use, so `__all__` leaves them out.
LAZY_NAMESPACES = ("models", "training")

INTRODUCTION = """\
# Full reference

All names are under `import mcbn_jax as mcbn`, and the [index](api.md) groups them by purpose.
T counts draws, N rows, D outputs and C classes. The examples assume an untrained `models.MLP` as
`net` and `params`, 20 draws as `stats`, and 100 and 5 rows of three features as `x_train` and
`x_test`.
"""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    names = sorted([*mcbn_jax.__all__, *LAZY_NAMESPACES], key=str.lower)
    directives = [f"::: mcbn_jax.{name}\n" for name in names]
    # `FitInfo` stands under `tau` too, and two headings for it would make its links ambiguous.
    members = [name for name in mcbn_jax.calibration.__all__ if name != "FitInfo"]
    directives[names.index("calibration")] += f"    options:\n      members: {members}\n"
    content = "\n".join([INTRODUCTION, *directives])
    files.append(File.generated(config, "reference/full.md", content=content))
    for table in sorted(RESULTS.glob("*.md")):
        content = f"# `{table.stem}`\n\n{table.read_text(encoding='utf-8')}"
        files.append(File.generated(config, f"tables/{table.name}", content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Points each link to a result table at the site's copy."""
    return markdown.replace("../benchmarks/results/", "tables/")
