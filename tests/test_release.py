"""What was written against a release keeps working: its programs, and its files."""

import json

import numpy as np
import pytest

from tests import interface, stored
from tests.helpers import ROOT, close

RELEASES = sorted(ROOT.glob("tests/data/interface_*.json"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_released_is_removed_or_reordered(release):
    released = json.loads(release.read_text(encoding="utf-8"))
    assert len(released) > 100
    assert list(interface.breaks(released, interface.describe())) == []


@pytest.mark.parametrize("kind", stored.KINDS, ids=lambda kind: kind.name)
@pytest.mark.parametrize("folder", sorted(ROOT.glob("tests/data/stored_*")), ids=lambda p: p.name)
def test_a_stored_file_answers_as_it_did(folder, kind):
    with np.load(folder / "answers.npz") as file:
        before = {name: file[name] for name in file if name.startswith(kind.name)}
    now = kind.answered(folder)
    assert before
    for name, answer in before.items():
        if answer.dtype.kind == "U":
            assert now[name] == answer
        else:
            close(now[name], answer)


def compared(function):
    released = {"f": interface.parameters(lambda a, b=1, *, c=2, d=3: None)}
    return list(interface.breaks(released, {"f": interface.parameters(function)}))


def test_adding_passes():
    assert not compared(lambda a, b=1, extra=0, *, c=2, between=0, d=3: None)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda a, *, c=2, d=3: None, "b is gone"),
        (lambda a, b=1, *, d=3, c=2: None, "the order changed"),
        (lambda a, b=5, *, c=2, d=3: None, "the default of b changed"),
        (lambda a, *, b=1, c=2, d=3: None, "b is no longer POSITIONAL_OR_KEYWORD"),
        (lambda a, b=1, *, c=2, d=3, e: None, "e is new and has no default"),
        (lambda a, e=0, b=1, *, c=2, d=3: None, "a new parameter takes the position of an old one"),
    ],
)
def test_any_other_change_fails(function, complaint):
    assert compared(function) == [f"f: {complaint}"]


def test_a_missing_name_fails():
    assert list(interface.breaks({"f": None}, {})) == ["f is gone"]
