"""The manual shows the committed results, and the writer that keeps it so."""

import argparse

import pytest

from benchmarks import pages
from benchmarks.common import Run

PAGES = sorted(pages.DOCS.rglob("*.md"))
OLD = "| a |\n| --- |\n| 1 |\n"
NEW = "| a |\n| --- |\n| 2 |\n"


def place(name, table):
    return f"<!-- table: {name} -->\n\n{table}\n<!-- end of table -->\n"


def read(path):
    return path.read_text(encoding="utf-8")


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The one page of a temporary manual, with a place for `toy_scores`."""
    monkeypatch.setattr(pages, "DOCS", tmp_path / "docs")
    monkeypatch.setattr(pages, "RESULTS", tmp_path / "results")
    pages.DOCS.mkdir()
    pages.RESULTS.mkdir()
    path = pages.DOCS / "page.md"
    path.write_text(place("toy_scores", OLD), encoding="utf-8")
    return path


@pytest.mark.parametrize("path", [p for p in PAGES if pages.table_names(p)], ids=lambda p: p.stem)
def test_the_tables_of_a_page_are_current(path):
    current = pages.render(path, pages.read_tables(pages.RESULTS))
    assert read(path) == current, "Run python -m benchmarks.pages."


def test_every_result_table_is_shown_or_linked_in_exactly_one_place():
    shown = [name for path in PAGES for name in pages.table_names(path)]
    linked = [name for path in PAGES for name in pages.linked_names(path)]
    assert shown
    assert sorted(shown + linked) == sorted(pages.read_tables(pages.RESULTS))


def test_only_the_named_table_changes(page):
    def text(table):
        return f"# τ\n\n{place('first', table)}\nProse.\n\n{OLD}\n{place('second', OLD)}\nMore.\n"

    page.write_text(text(OLD), encoding="utf-8")
    pages.write({"first": NEW}, pages.DOCS)
    assert read(page) == text(NEW)


def test_an_empty_place_is_filled_with_the_table_as_it_is(page):
    table = "| \\1 ± \\g<name> |\n| --- |\n"
    page.write_text("<!-- table: new -->\n<!-- end of table -->\n", encoding="utf-8")
    pages.write({"new": table}, pages.DOCS)
    assert read(page) == place("new", table)


def test_a_current_page_is_left_alone(page, capsys):
    pages.write({"toy_scores": OLD}, pages.DOCS)
    assert read(page) == place("toy_scores", OLD)
    assert capsys.readouterr().out == ""


def test_a_lost_end_marker_is_refused_and_costs_no_prose(page):
    text = f"<!-- table: first -->\n\n{OLD}\nProse.\n\n{place('second', OLD)}"
    page.write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=r"page\.md, the table first has no end"):
        pages.write({"first": NEW}, pages.DOCS)
    assert read(page) == text


def test_a_table_without_a_place_is_reported(page, capsys):
    pages.write({"toy_scores": NEW, "toy_times": NEW}, pages.DOCS)
    printed = capsys.readouterr().out
    assert "No page shows toy_times" in printed
    assert "No page shows toy_scores" not in printed


def test_a_linked_table_is_not_reported(page, capsys):
    page.write_text("See [the times](../benchmarks/results/toy_times.md).\n", encoding="utf-8")
    pages.write({"toy_times": NEW}, pages.DOCS)
    assert capsys.readouterr().out == ""


def test_the_command_refreshes_pages_from_the_result_files(page):
    (pages.RESULTS / "toy_scores.md").write_text(NEW, encoding="utf-8")
    pages.main()
    assert read(page) == place("toy_scores", NEW)


def test_a_full_run_writes_the_result_and_the_page(page, tmp_path):
    run = Run("toy", argparse.Namespace(quick=False, work=tmp_path / "work"))
    run.table("scores", [{"a": 2}])
    assert pages.read_tables(pages.RESULTS) == {"toy_scores": NEW}
    assert read(page) == place("toy_scores", NEW)


@pytest.mark.parametrize(("quick", "in_manual"), [(True, True), (False, False)])
def test_a_quick_run_or_one_for_another_device_writes_neither(quick, in_manual, page, tmp_path):
    run = Run("toy", argparse.Namespace(quick=quick, work=tmp_path / "work"), in_manual=in_manual)
    run.table("scores", [{"a": 2}])
    assert pages.read_tables(run.results) == {"toy_scores": NEW}
    assert pages.read_tables(pages.RESULTS) == {}
    assert read(page) == place("toy_scores", OLD)
