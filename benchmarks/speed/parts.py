"""Running the benchmark in parts, each of which is measured whole and then kept."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from benchmarks.common import Run, markdown, write_whole
from benchmarks.speed.cells import Tables


class Part(NamedTuple):
    """Contenders that are timed together, so that no ratio spans two runs.

    Attributes:
        tables: The tables that it has rows for.
        measure: Gives those rows.
    """

    tables: tuple[str, ...]
    measure: Callable[[], Tables]


class Kept:
    """The rows of finished parts. Those measured under other `settings` do not count."""

    def __init__(self, run: Run, settings: Mapping[str, object]) -> None:
        self.folder = run.work
        self.settings = dict(settings)

    def read(self, name: str) -> Tables | None:
        path = self.folder / f"{name}.json"
        if not path.exists():
            return None
        content = json.loads(path.read_bytes())
        return content["tables"] if content["settings"] == self.settings else None

    def write(self, name: str, tables: Tables) -> None:
        content = {"settings": self.settings, "tables": tables}
        write_whole(self.folder / f"{name}.json", json.dumps(content).encode())

    def forget(self, name: str) -> None:
        (self.folder / f"{name}.json").unlink(missing_ok=True)


def run_parts(run: Run, parts: Mapping[str, Part], chosen: Collection[str], kept: Kept) -> bool:
    """Measures the chosen parts that are not kept, and writes those of their tables that are whole.

    Returns:
        Whether any table was written.
    """
    for name in chosen:
        if kept.read(name) is None:
            print(f"Measuring {name}.", flush=True)
            kept.write(name, parts[name].measure())
        else:
            print(f"Keeping {name} from an earlier run. --again measures it anew.")

    has_written = False
    for table in dict.fromkeys(table for name in chosen for table in parts[name].tables):
        sources = {name: kept.read(name) for name, part in parts.items() if table in part.tables}
        rows = [row for tables in sources.values() if tables for row in tables[table]]
        missing = [name for name, tables in sources.items() if tables is None]
        if missing:
            print(f"\n{table}, not written without {', '.join(missing)}\n{markdown(rows)}")
        else:
            run.table(table, rows)
            has_written = True
    return has_written
