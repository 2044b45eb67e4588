import functools
import http.server
import threading

import numpy as np
import pytest

from benchmarks.images.camvid import boundaries, mean_iou
from benchmarks.uci import fetch
from benchmarks.uci.data import Data, fold, paper_split, standard_splits
from tests.helpers import close, same

TABLE = np.arange(12).reshape(3, 4) / 8


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A stand-in for the public repository, whose last column is no feature and no target."""
    folder = tmp_path / "clone" / "UCI_Datasets" / "power-plant" / "data"
    folder.mkdir(parents=True)
    (folder / "data.txt").write_bytes(
        b"".join(b"%g\t%g %g  %g \r\n" % tuple(row) for row in TABLE) + b"\n"
    )
    np.savetxt(folder / "index_features.txt", [0, 1])
    (folder / "index_target.txt").write_text("2\n")
    monkeypatch.setitem(
        fetch.SETS, "power", ("power-plant", fetch.checksum(TABLE[:, :2], TABLE[:, 2:3]))
    )
    return tmp_path / "clone"


def test_the_folder_is_built_from_a_clone_or_a_url(source, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=source)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for name, origin in {
                "a": str(source),
                "b": f"http://127.0.0.1:{server.server_port}",
            }.items():
                fetch.fetch("power", origin, tmp_path / name)
                same(Data.read(tmp_path / name, "power")[1:], (TABLE[:, :2], TABLE[:, 2:3]))
        finally:
            server.shutdown()


def test_another_table_or_a_missing_one_is_refused(source, tmp_path):
    np.savetxt(next(source.rglob("data.txt")), TABLE[::-1])
    with pytest.raises(SystemExit, match="not the table"):
        fetch.fetch("power", str(source), tmp_path)
    with pytest.raises(SystemExit, match=r"Cannot read .*yacht.*--source"):
        fetch.fetch("yacht", str(source), tmp_path)
    assert not (tmp_path / "uci").exists()


def test_splits_never_overlap():
    train, test = paper_split(308, 0)
    held_out = [fold(train, k)[1] for k in range(5)]
    assert len(np.unique(np.concatenate([*held_out, test]))) == 5 * 49 + 62
    assert not set(fold(train, 2)[0]) & set(held_out[2])
    for train, test in standard_splits(308, 2):
        assert len(test) == 31 and sorted([*train, *test]) == list(range(308))


def test_the_segmentation_scores():
    same(boundaries(np.array([[[0, 0, 1, 1]]])), [[[0, 1, 1, 0]]])
    close(mean_iou(np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1]), 2), (1 / 2 + 2 / 3) / 2)
