"""A mkdocs hook that adds the full API reference to the built site.

The page is only mkdocstrings directives, which a git host cannot render, so it is not in `docs/`.
"""

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import mcbn_jax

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
    files.append(File.generated(config, "reference.md", content=content))
    return files
