"""Describes the package's public interface, and compares one description with another.

To pin a release, run this in a checkout of it: python -m tests.interface > tests/data/NAME.json
"""

import importlib
import inspect
import json
import pkgutil

import mcbn_jax

REQUIRED = "required"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def public_modules():
    yield mcbn_jax
    for found in pkgutil.walk_packages(mcbn_jax.__path__, "mcbn_jax."):
        if "._" not in found.name:
            yield importlib.import_module(found.name)


def public_names(module):
    """A module's `__all__`, or else what it defines itself, type aliases included."""
    if hasattr(module, "__all__"):
        return module.__all__
    defined = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
    ]
    return [name for name in [*defined, *inspect.get_annotations(module)] if name[0] != "_"]


def parameters(function):
    """Each public parameter as "name KIND default", in order."""

    def default(value):
        if value is inspect.Parameter.empty:
            return REQUIRED
        if inspect.isfunction(value):
            return value.__name__
        is_plain = repr(value).isprintable() and " at 0x" not in repr(value)
        return repr(value) if is_plain else type(value).__name__

    found = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name} {default(p.default)}" for p in found if p.name[0] != "_"]


def members(cls):
    """The public methods, properties and tuple fields that the package gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mcbn_jax")]
    names = {name for base in ours for name in vars(base) if name[0] != "_" or name == "__call__"}
    fields = getattr(cls, "__dataclass_fields__", ())
    return sorted(names - set(fields) - {"scope"})


def describe():
    """Each public name's parameters, or None for what is not called."""
    interface = {}
    for module in public_modules():
        interface[module.__name__] = None
        for name in public_names(module):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = type(value) is not type(dict[str, int]) and inspect.isclass(value)
            interface[path] = parameters(value) if is_class or inspect.isfunction(value) else None
            if not is_class:
                continue
            for member in members(value):
                method = getattr(value, member)
                signature = parameters(method) if inspect.isfunction(method) else None
                interface[f"{path}.{member}"] = signature
            if issubclass(value, tuple):  # A longer tuple would no longer unpack.
                interface[f"{path}: a tuple of {len(value._fields)}"] = None
    return dict(sorted(interface.items()))


def breaks(released, present):
    """Every way in which a program written for `released` could fail on `present`."""
    for name, before in released.items():
        if name not in present:
            yield f"{name} is gone"
        elif before is not None:
            yield from (f"{name}: {change}" for change in _changes(before, present[name] or []))


def _changes(before, after):
    old, new = _by_name(before), _by_name(after)
    for name, (kind, default) in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif new[name][0] != kind:
            yield f"{name} is no longer {kind}"
        elif default not in (REQUIRED, new[name][1]):
            yield f"the default of {name} changed"
    for name, (_, default) in new.items():
        if name not in old and default == REQUIRED:
            yield f"{name} is new and has no default"
    if [name for name in new if name in old] != [name for name in old if name in new]:
        yield "the order changed"
    positional = [name for name, (kind, _) in old.items() if kind in POSITIONAL]
    if any(name not in old for name in list(new)[: len(positional)]):
        yield "a new parameter takes the position of an old one"


def _by_name(described):
    return {name: rest for name, *rest in (line.split(" ", 2) for line in described)}


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
