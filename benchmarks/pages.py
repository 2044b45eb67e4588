"""Copies the result tables into the manual, so that they show on a git host as on the built site.

A page holds `results/speed_times.md` between the lines `<!-- table: speed_times -->` and
`<!-- end of table -->`. A full benchmark run fills in its own tables, and
`python -m benchmarks.pages` fills in all of them. A page may link a table's file instead.
"""

import re
from collections.abc import Mapping
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"

_END = "<!-- end of table -->"
# Only table rows and blank lines may stand between the markers, so a lost end marker can never
# make the writer replace prose. The second group is then missing.
_PLACE = re.compile(
    rf"^<!-- table: (?P<name>\S+) -->$(?P<rest>\n(?:\|.*\n|\n)*{_END})?", re.MULTILINE
)
_LINK = re.compile(r"\]\([./]*benchmarks/results/(\w+)\.md\)")


def read_tables(results: Path) -> dict[str, str]:
    """The Markdown of each result table, by its file's name without `.md`."""
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(results.glob("*.md"))}


def table_names(page: Path) -> list[str]:
    """The tables that a page has a place for, in order."""
    text = page.read_text(encoding="utf-8")
    return [place["name"] for place in _PLACE.finditer(text)]


def linked_names(page: Path) -> list[str]:
    """The tables whose files a page links, in order."""
    return _LINK.findall(page.read_text(encoding="utf-8"))


def render(page: Path, tables: Mapping[str, str]) -> str:
    """The page's text with these tables in their places. Its other tables stay as they are."""

    def fill(place: re.Match[str]) -> str:
        name = place["name"]
        if place["rest"] is None:
            raise ValueError(f"In {page}, the table {name} has no end. Put {_END} after its rows.")
        if name not in tables:
            return place.group()
        return f"<!-- table: {name} -->\n\n{tables[name]}\n{_END}"

    return _PLACE.sub(fill, page.read_text(encoding="utf-8"))


def write(tables: Mapping[str, str], docs: Path) -> None:
    """Updates the pages under `docs`, and prints which changed and which tables none has."""
    unplaced = set(tables)
    for page in sorted(docs.rglob("*.md")):
        unplaced -= {*table_names(page), *linked_names(page)}
        text = render(page, tables)
        if text != page.read_text(encoding="utf-8"):
            page.write_text(text, encoding="utf-8")
            print(f"Updated {page}.")
    for name in sorted(unplaced):
        print(f"No page shows {name}. Link it, or add <!-- table: {name} --> and {_END} to one.")


def main() -> None:
    write(read_tables(RESULTS), DOCS)


if __name__ == "__main__":
    main()
