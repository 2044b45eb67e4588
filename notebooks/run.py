"""Executes the notebooks. With --write it also stores their outputs."""

import argparse
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).parent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("notebooks", nargs="*", type=Path, default=sorted(HERE.glob("*.ipynb")))
parser.add_argument("--write", action="store_true")
args = parser.parse_args()

for path in args.notebooks:
    notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
    NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True).execute()
    print(f"{path.name} ran in {time.perf_counter() - start:.0f} s")
    if args.write:
        for cell in notebook.cells:
            if "outputs" in cell:  # Progress bars and warnings, which name local paths.
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
        nbformat.write(notebook, path)
