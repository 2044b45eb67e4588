"""Importing the packages that only an extra installs."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with the `{extra}` extra. In a checkout of "
            f"mcbn-jax, run: pip install '.[{extra}]'",
            name=error.name,
        ) from error
