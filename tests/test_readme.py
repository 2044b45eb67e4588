"""The README's figures are those of the committed results, and its links lead somewhere."""

import re

import pytest

from benchmarks import pages
from tests.helpers import ROOT

README = ROOT / "README.md"
MANUAL = sorted(pages.DOCS.rglob("*.md"))


def cells(line):
    return [cell.strip(" *") for cell in line.strip("|").split("|")]


def rows_of(table, *row_start):
    """The rows of a result table that start with these cells, each by its headings."""
    headings, _, *rows = map(cells, pages.read_tables(pages.RESULTS)[table].splitlines())
    chosen = [row for row in rows if tuple(row[: len(row_start)]) == row_start]
    return [dict(zip(headings, row, strict=True)) for row in chosen]


def column(table, heading, *row_start):
    return [row[heading] for row in rows_of(table, *row_start)]


def figure(table, heading, *row_start):
    """One figure of a result table, without its standard error."""
    (cell,) = column(table, heading, *row_start)
    return cell.split(" ± ")[0]


def classifiers():
    def gains(method):
        (row,) = rows_of("classifiers_nll", method)
        changes = [cell for heading, cell in row.items() if heading not in ("", "passes") and cell]
        found = [0 - float(cell.split()[0]) for cell in changes]
        return f"{min(found):.1f}% to {max(found):.1f}%"

    without, five = gains("`fit`"), gains("ensemble of five")
    return [
        f"{gains('`fit`, neighbors')}, from one pass and a search",
        f"Without neighbors: {without}. Five networks, on three of them: {five}",
    ]


def regression():
    def counts(table):
        gaps = [map(float, cell.split(" ± ")) for cell in column(table, "less ensemble")]
        scores = [gap / error for gap, error in gaps]
        return f"{sum(z > 2 for z in scores)}, behind on {sum(z < -2 for z in scores)}"

    return [
        f"Ahead of five networks on {counts('uci_standard_neighbors')}",
        f"Without neighbors: ahead on {counts('uci_standard_fit')}",
    ]


def linearize():
    passes = column("linearized_times", "standard passes")[1]
    _, own, thinned, *_ = column("linearized_times", "error of the std")
    return [
        f"{passes} passes, and a std off by {own}",
        f"Thinned draws in that time: off by {thinned}",
    ]


def detect():
    methods = ("`detect`", "KS on the softmax", "MMD on the last features")
    ours, *peers = (int(figure("shift_detection", m, "mild, held-out half")) for m in methods)
    return [f"{ours}%", f"The better of two drift tests: {max(peers)}%"]


def adapt():
    row = "severe, held-out half"
    ours = figure("shift_adaptation_accuracy", "`adapt` with usual rows", row, "32")
    replaced = figure("shift_adaptation_accuracy", "replacement", row, "32")
    downloaded = figure("shift_downloaded_accuracy", "change", row)
    return [
        f"ResNet-8: {ours}. A downloaded ResNet-18: {downloaded}",
        f"Replacing the ResNet-8's statistics: {replaced}",
    ]


def speed():
    row = "MLP, T 500, 8,192 rows"
    ours, peer = (figure("speed_times", name, row) for name in ("predict", "torch-uncertainty"))
    return [f"{ours} ms", f"torch-uncertainty: {peer} ms"]


def test_every_figure_in_the_readme_is_that_of_the_results():
    rows = map(cells, re.findall(r"^\| `.*", README.read_text(encoding="utf-8"), re.M))
    assert {call: figures for call, _, *figures in rows} == {
        "`fit(..., Categorical, neighbors=True)`": classifiers(),
        "`fit(..., Gaussian, neighbors=True)`": regression(),
        "`linearize(...)`": linearize(),
        "`shift.detect(...)`": detect(),
        "`shift.adapt(..., likelihood=..., x_usual=...)`": adapt(),
        "`predict(..., Gaussian(tau))`": speed(),
    }


def links(page):
    """The file and the anchor of each relative link. Either may be empty."""
    return re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("folder", [".", "benchmarks"])
def test_the_links_of_a_readme_lead_somewhere(folder):
    """The site's strict build checks the manual's own links, but holds no README."""
    page = ROOT / folder / "README.md"
    assert links(page)
    for file, anchor in links(page):
        target = page.parent / (file or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_every_page_of_the_manual():
    assert set(MANUAL) <= {ROOT / file for file, _ in links(README)}
