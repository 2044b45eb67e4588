import io
import os
import zipfile

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import problem, same, start_python
from tests.storage.conftest import NOISE


def test_foreign_files_are_refused(tmp_path):
    np.savez(tmp_path / "other.npz", x=np.ones(3))
    np.save(tmp_path / "other.npy", np.ones(3))
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}: .*not a file of saved draws"):
            mcbn.load(path)


def test_a_declared_size_is_refused_before_it_is_allocated(saved):
    with pytest.raises(ValueError, match="past the limit of 100"):
        mcbn.load(saved, max_bytes=100)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)}
    )
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("mean_9.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"declares 400,000,000,0.*max_bytes"):
        mcbn.load(saved)


def test_seeded_corruptions_are_refused_or_harmless(saved):
    whole, rng, refused = saved.read_bytes(), np.random.default_rng(0), 0
    for trial in range(600):
        damaged = bytearray(whole[: rng.integers(len(whole))] if trial % 4 == 0 else whole)
        if trial % 4:
            damaged[rng.integers(len(whole))] ^= rng.integers(1, 256)
        saved.write_bytes(damaged)
        try:
            loaded = mcbn.load(saved, params=problem().params)
        except ValueError as error:
            assert str(saved) in str(error)
            refused += 1
        else:
            assert list(loaded[0]) == list(problem().stats)
            same(loaded, (problem().stats, NOISE))
    assert refused > 450


def test_a_failed_write_leaves_the_earlier_file_whole(saved, monkeypatch):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match="non-finite"):
        mcbn.save(saved, jax.tree.map(lambda s: s * np.nan, problem().stats))

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*draws"):
        mcbn.save(saved, problem().stats)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == ["draws"]


def test_a_file_keeps_its_mode_and_is_saved_where_chmod_is_refused(saved, monkeypatch):
    saved.chmod(0o640)
    mcbn.save(saved, problem().stats, NOISE)
    assert saved.stat().st_mode & 0o777 == 0o640

    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    mcbn.save(saved, problem().stats)
    assert mcbn.load(saved)[1] is None


@pytest.mark.subprocess
def test_a_kill_leaves_the_earlier_file_whole(saved):
    before = saved.read_bytes()
    program = (
        "import os, sys, numpy as np, mcbn_jax as mcbn\n"
        "np.lib.format.write_array = lambda file, *a, **k: (file.write(b'half'), os._exit(9))\n"
        "mcbn.save(sys.argv[1], mcbn.load(sys.argv[1])[0])"
    )
    process = start_python("-c", program, saved)
    process.communicate()
    assert process.returncode == 9 and saved.read_bytes() == before


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path):
    pipe, link = tmp_path / "pipe", tmp_path / "link"
    os.mkfifo(pipe)
    link.symlink_to(pipe)
    for path in (pipe, link):
        with pytest.raises(ValueError, match="it is a pipe"):
            mcbn.save(path, problem().stats)
        with pytest.raises(ValueError, match="it is a pipe"):
            mcbn.load(path)
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", ["out/", "out/.", "out/inner/..", "draws/"])
def test_the_name_of_a_folder_is_refused_though_none_exists(name, saved):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match="it is a folder"):
        mcbn.save(f"{saved.parent}/{name}", problem().stats)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == ["draws"]
