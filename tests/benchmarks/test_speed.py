"""The speed benchmark keeps whole parts, and writes whole tables."""

import argparse

import pytest

from benchmarks import pages
from benchmarks.common import Run
from benchmarks.speed.parts import Kept, Part, run_parts

BOTH = "| part |\n| --- |\n| a |\n| b |\n"


@pytest.fixture
def run(tmp_path):
    return Run("toy", argparse.Namespace(quick=True, work=tmp_path))


def measured(run, chosen, *, stops_at=None, rounds=5):
    """The parts that one run measures. Both have a row of the same table."""
    names = []

    def part(name):
        def measure():
            if name == stops_at:
                raise KeyboardInterrupt
            names.append(name)
            return {"times": [{"part": name}]}

        return Part(("times",), measure)

    run_parts(run, {name: part(name) for name in "ab"}, chosen, Kept(run, {"rounds": rounds}))
    return names


def test_a_stopped_run_resumes_at_its_unfinished_part(run):
    with pytest.raises(KeyboardInterrupt):
        measured(run, "ab", stops_at="b")
    assert measured(run, "ab") == ["b"]
    assert measured(run, "ab") == []
    assert pages.read_tables(run.results) == {"toy_times": BOTH}


def test_one_part_is_printed_but_replaces_no_table_until_the_others_are_kept(run, capsys):
    assert measured(run, "b") == ["b"]
    assert "| b |" in capsys.readouterr().out
    assert pages.read_tables(run.results) == {}
    assert measured(run, "a") == ["a"]
    assert pages.read_tables(run.results) == {"toy_times": BOTH}


def test_a_part_is_measured_again_under_other_settings_or_once_forgotten(run):
    measured(run, "ab")
    assert measured(run, "ab", rounds=2) == ["a", "b"]
    Kept(run, {}).forget("b")
    assert measured(run, "ab", rounds=2) == ["b"]
