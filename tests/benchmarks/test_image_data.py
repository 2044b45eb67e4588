"""The image data's scripts, on small made-up sources in the layouts of the real ones."""

import collections
import csv
import io
import pickle
import shutil
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from benchmarks.common import load
from benchmarks.images.fetch import __main__ as command
from benchmarks.images.fetch import cifar, photos
from benchmarks.images.fetch.output import checksum
from benchmarks.images.fetch.source import SourceError

equal = np.testing.assert_array_equal


def run(name, source, tmp_path):
    command.main(["--data", str(tmp_path / "data"), "--sets", name, f"--{name}", str(source)])
    return tmp_path / "data"


def refused(name, source, tmp_path, cause):
    with pytest.raises(SystemExit, match=rf"Cannot build {name} .*{cause}.* as --{name}\.$"):
        run(name, source, tmp_path)
    assert not (tmp_path / "data").exists()


def packed(folder, kind):
    name = shutil.make_archive(str(folder), kind, folder.parent, folder.name)
    return folder.parent / name


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=0)


# CIFAR


def python2(value):
    """The opcodes with which Python 2 pickled the archives. Python 3 writes other ones."""
    if isinstance(value, str):
        return python2(value.encode())
    if isinstance(value, bytes):
        return b"T" + struct.pack("<i", len(value)) + value
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, tuple):
        return b"(" + b"".join(map(python2, value)) + b"t"
    if isinstance(value, list):
        return b"](" + b"".join(map(python2, value)) + b"e"
    if isinstance(value, dict):
        return b"}(" + b"".join(python2(k) + python2(v) for k, v in value.items()) + b"u"
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN" + 2 * python2(-1) + b"K\x00tb"
    state = python2(1) + python2(value.shape) + dtype + b"\x89" + python2(value.tobytes())
    return empty + b"(" + state + b"tb"


def dump(path, **entries):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\x80\x02" + python2(entries) + b".")


def batch(path, key, seed):
    """Writes four images of each of three classes, and returns (label, file name, image) rows."""
    rng = np.random.default_rng(seed)
    x = rng.integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
    y = rng.permutation(np.arange(12) % 3).tolist()
    names = [f"thing_s_{number:06}.png" for number in rng.choice(10**6, 12, replace=False)]
    data = np.hstack([x[..., channel].reshape(12, -1) for channel in range(3)])
    dump(path, data=data, filenames=names, coarse_labels=[0] * 12, **{key: y})
    return list(zip(y, names, x, strict=True))


@pytest.fixture
def cifar10(tmp_path, monkeypatch):
    monkeypatch.setattr(cifar, "PER_CLASS", {"cifar10_train": 7, "cifar10_test": 3})
    folder = tmp_path / "cifar-10-batches-py"
    dump(folder / "batches.meta", label_names=["ant", "bee", "cat"])
    train = [row for k in range(1, 6) for row in batch(folder / f"data_batch_{k}", "labels", k)]
    return folder, train, batch(folder / "test_batch", "labels", 0)


def first_of_each_class(rows, count):
    ordered = sorted(rows, key=lambda row: row[:2])
    seen, kept = collections.Counter(), []
    for place in np.random.default_rng(0).permutation(len(rows)):
        label = ordered[place][0]
        seen[label] += 1
        if seen[label] <= count:
            kept.append(ordered[place])
    return kept


def assert_subset(path, rows, count):
    arrays = load(path)
    assert list(arrays) == ["x", "y", "class_names"]
    equal(arrays["x"], np.stack([row[2] for row in rows]), strict=True)
    equal(arrays["y"], np.array([row[0] for row in rows], np.int32), strict=True)
    equal(np.bincount(arrays["y"]), [count] * 3)
    equal(arrays["class_names"], ["ant", "bee", "cat"])


@pytest.mark.filterwarnings("ignore")  # NumPy deprecates what the real archives hold.
def test_the_made_up_batches_are_true_pickles_of_arrays(cifar10):
    folder, _, test = cifar10
    data = pickle.loads((folder / "test_batch").read_bytes(), encoding="bytes")[b"data"]
    equal(data[5, 1024:2048], test[5][2][..., 1].ravel(), strict=True)


@pytest.mark.parametrize("form", ["folder", "parent", "gztar", "zip", "url"])
def test_cifar10_is_built_from_any_form_of_source(cifar10, tmp_path, form):
    folder, train, test = cifar10
    source = {
        "folder": lambda: folder,
        "parent": lambda: folder.parent,
        "gztar": lambda: packed(folder, "gztar"),
        "zip": lambda: packed(folder, "zip"),
        "url": lambda: packed(folder, "gztar").as_uri(),
    }[form]()
    before = set(tmp_path.rglob("*"))
    data = run("cifar10", source, tmp_path)
    assert_subset(data / "cifar10_train.npz", first_of_each_class(train, 7), 7)
    kept = first_of_each_class(test, 3)
    shuffled = [kept[place] for place in np.random.default_rng(0).permutation(9)]
    assert_subset(data / "cifar10_test.npz", shuffled, 3)
    new = {path.name for path in set(tmp_path.rglob("*")) - before}
    assert new == {"data", "cifar10_train.npz", "cifar10_test.npz"}


def test_cifar100_has_the_fine_labels(tmp_path, monkeypatch):
    monkeypatch.setitem(cifar.PER_CLASS, "cifar100_test", 2)
    folder = tmp_path / "cifar-100-python"
    dump(folder / "meta", fine_label_names=["ant", "bee", "cat"], coarse_label_names=["animal"])
    rows = batch(folder / "test", "fine_labels", 0)
    data = run("cifar100", packed(folder, "gztar"), tmp_path)
    assert_subset(data / "cifar100_test.npz", first_of_each_class(rows, 2), 2)


def test_too_few_images_of_a_class_are_refused(cifar10, tmp_path):
    cifar.PER_CLASS["cifar10_test"] = 5
    refused("cifar10", cifar10[0], tmp_path, "4 images of ant where 5 are needed")


def test_a_batch_that_is_cut_short_or_missing_is_refused(cifar10, tmp_path):
    path = cifar10[0] / "data_batch_3"
    path.write_bytes(path.read_bytes()[:5000])
    refused("cifar10", cifar10[0], tmp_path, "data_batch_3 is not a whole CIFAR batch")
    path.unlink()
    refused("cifar10", cifar10[0], tmp_path, "data_batch_3 is missing")


def test_a_pickle_of_anything_but_plain_data_is_refused(cifar10, tmp_path):
    (cifar10[0] / "batches.meta").write_bytes(pickle.dumps(collections.OrderedDict()))
    refused("cifar10", cifar10[0], tmp_path, "asks for collections.OrderedDict")


# Sources and the command


def test_a_missing_source_is_refused(tmp_path):
    refused("camvid", tmp_path / "absent.zip", tmp_path, "cannot be read")
    refused("photos", (tmp_path / "absent.zip").as_uri(), tmp_path, "cannot be read")


@pytest.mark.parametrize("kind", ["gztar", "zip"])
@pytest.mark.parametrize("end", [1000, 100_000, -4])
def test_a_truncated_archive_is_refused(cifar10, tmp_path, kind, end):
    archive = packed(cifar10[0], kind)
    archive.write_bytes(archive.read_bytes()[:end])
    refused("cifar10", archive, tmp_path, "cut short or damaged")


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_a_changed_byte_in_an_archive_is_refused(cifar10, tmp_path, kind):
    archive = packed(cifar10[0], kind)
    content = bytearray(archive.read_bytes())
    content[100_000] ^= 1
    archive.write_bytes(content)
    refused("cifar10", archive, tmp_path, "CRC")


def test_another_layout_is_refused(cifar10, tmp_path):
    folder = cifar10[0]
    refused("cifar100", folder, tmp_path, "holds no meta")
    refused("cifar10", folder / "test_batch", tmp_path, "not a folder, a zip archive or a tar.gz")
    shutil.copytree(folder, tmp_path / "copy")
    refused("cifar10", tmp_path, tmp_path, "more than one batches.meta")


def test_a_folder_that_cannot_be_written_is_named(cifar10, tmp_path):
    (tmp_path / "data").touch()
    with pytest.raises(SystemExit, match=r"Cannot write .*--data"):
        run("cifar10", cifar10[0], tmp_path)


def test_the_user_is_told_whether_the_data_is_that_of_the_results(
    cifar10, tmp_path, monkeypatch, capsys
):
    data = run("cifar10", cifar10[0], tmp_path)
    assert capsys.readouterr().out.count("Figures may differ") == 2
    monkeypatch.setitem(
        command.CHECKSUMS, "cifar10_test.npz", checksum(load(data / "cifar10_test.npz"))
    )
    run("cifar10", cifar10[0], tmp_path)
    train, test, credit = capsys.readouterr().out.splitlines()
    assert "Figures may differ" in train
    assert "the very data" in test
    assert "Krizhevsky" in credit


def test_the_checksum_sees_order_and_shape_but_not_storage():
    x = np.arange(6, dtype="<i4").reshape(2, 3)
    assert checksum({"x": x}) == checksum({"x": np.asfortranarray(x, ">i4")})
    assert len({checksum({"x": other}) for other in (x, x[::-1], x.reshape(3, 2))}) == 3


# CamVid


@pytest.fixture
def camvid(tmp_path):
    rng = np.random.default_rng(0)
    folder, frames = tmp_path / "SegNet-Tutorial" / "CamVid", {}
    for split, names in {"train": ["a_1", "a_2"], "val": ["b_1"], "test": ["c_1"]}.items():
        x = rng.integers(256, size=(len(names), 360, 480, 3), dtype=np.uint8)
        y = rng.integers(12, size=(len(names), 360, 480), dtype=np.uint8)
        lines = []
        for name, image, labels in zip(names, x, y, strict=True):
            paths = [f"{split}/{name}.png", f"{split}annot/{name}.png"]
            save(folder / paths[0], image)
            save(folder / paths[1], labels)
            lines.append(" ".join(f"/SegNet/CamVid/{path}" for path in paths))
        (folder / f"{split}.txt").write_text("\n".join(lines) + "\n")
        frames[split] = names, x, y
    return folder, frames


def box_members(values):
    return np.stack([values[:, i::4, j::4] for i in range(4) for j in range(4)], axis=-1)


def test_camvid_has_box_means_and_majority_votes(camvid, tmp_path):
    folder, frames = camvid
    save(folder / "train" / "unlisted.png", frames["val"][1][0])
    arrays = load(run("camvid", packed(folder.parent, "zip"), tmp_path) / "camvid.npz")
    for split, (names, x, y) in frames.items():
        means = np.floor(box_members(x).mean(-1) + 0.5)
        votes = np.apply_along_axis(lambda box: np.bincount(box).argmax(), -1, box_members(y))
        equal(arrays[f"x_{split}"], means.astype(np.uint8), strict=True)
        equal(arrays[f"y_{split}"], votes.astype(np.uint8), strict=True)
        equal(arrays[f"frames_{split}"], names)
    assert arrays["ignore_label"] == len(arrays["class_names"]) == 11
    assert arrays["palette"].shape == (12, 3)


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("train/a_2.png", np.zeros((720, 960, 3), np.uint8), r"a_2.png has shape \(720, 960, 3\)"),
        ("valannot/b_1.png", np.zeros((360, 480, 3), np.uint8), r"not \(360, 480\)"),
        ("testannot/c_1.png", np.full((360, 480), 30, np.uint8), "c_1.png has label 30"),
    ],
)
def test_another_edition_of_camvid_is_refused(camvid, tmp_path, name, pixels, cause):
    save(camvid[0] / name, pixels)
    refused("camvid", camvid[0], tmp_path, cause)


def test_an_empty_split_or_a_broken_frame_is_refused(camvid, tmp_path):
    folder = camvid[0]
    (folder / "val.txt").write_text("\n")
    refused("camvid", folder, tmp_path, "val.txt lists no frames")
    frame = folder / "train" / "a_1.png"
    frame.write_bytes(frame.read_bytes()[:1000])
    refused("camvid", folder, tmp_path, "a_1.png is not a whole image")


# Photos

TABLE = (
    "ImageId,URL,TrueLabel,TargetClass,OriginalLandingURL,License,Author\n"
    "p0,u,1,5,https://example.org/0,CC,Ann\n"
    'p1,u,1000,5,https://example.org/1,CC,"Bo, ""the"" Second"\n'
    "p2,u,17,5,https://example.org/2,CC,Zo\\303\\253\n"
    "p3,u,300,5,https://example.org/3,CC,Åsa \\o/\n"
    "p4,u,42,5,https://example.org/4,CC,Eve\n"
)
LABELS = [0, 999, 16, 299, 41]
AUTHORS = ["Ann", 'Bo, "the" Second', "Zoë", "Åsa \\o/", "Eve"]
ROWS = [(f"p{k}.jpg", LABELS[k], AUTHORS[k], f"https://example.org/{k}") for k in range(5)]


def ramps(side, blue):
    """A picture whose red grows downwards and whose green grows to the right, at any size."""
    down, right = (np.mgrid[:side, :side] + 0.5) * 255 / side
    return np.dstack([down, right, np.full_like(down, blue)])


@pytest.fixture
def flickr(tmp_path, monkeypatch):
    monkeypatch.setattr(photos, "TOTAL", 5)
    monkeypatch.setattr(photos, "KEPT", 4)
    folder = tmp_path / "Targeted-Transfer-main" / "dataset"
    for k in range(5):
        save(folder / "images" / f"p{k}.png", ramps(299, 50 * k).round().astype(np.uint8))
    (folder / "images.csv").write_text(TABLE, encoding="utf-8-sig")
    return folder


def test_the_photos_are_resized_and_keep_their_labels_and_credits(flickr, tmp_path):
    data = run("photos", packed(flickr.parent, "zip").as_uri(), tmp_path)
    kept = np.random.default_rng(7).permutation(5)[:4]
    with zipfile.ZipFile(data / "photos.zip") as archive:
        assert archive.namelist() == [*(f"p{k}.jpg" for k in kept), "labels.csv"]
        header, *rows = csv.reader(io.StringIO(archive.read("labels.csv").decode()))
        assert header == ["file", "label", "author", "source"]
        assert rows == [list(map(str, ROWS[k])) for k in kept]
        for k in kept:
            image = Image.open(archive.open(f"p{k}.jpg"))
            assert image.format == "JPEG"
            np.testing.assert_allclose(np.asarray(image), ramps(224, 50 * k), atol=4)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", ",,,, \n"),
        TABLE.replace("\n", "\n\n,,,,,,\n"),
        TABLE.replace(",17,", ", 17 ,").replace(",Author", ", Author"),
    ],
    ids=["plain", "crlf", "empty columns", "empty rows", "spaces"],
)
def test_the_table_is_read_as_spreadsheets_save_it(text):
    assert photos.read_table(text) == ROWS


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",17,", ",0,", "line 4 .* TrueLabel '0'"),
        (",17,", ",1001,", "line 4 .* TrueLabel '1001'"),
        (",17,", ",1.5,", "line 4 .* TrueLabel '1.5'"),
        ("p0", "", "line 2 .* no ImageId"),
        ("Ann", "Ann, Jr", "line 2 .* 8 cells, not 7"),
        ("Eve", '"Eve', "line 6 .* not CSV"),
        ("TargetClass", "TrueLabel", "needs one TrueLabel"),
        (",", ";", "needs one ImageId"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(old, new, cause):
    with pytest.raises(SourceError, match=cause):
        photos.read_table(TABLE.replace(old, new))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.partition("p4")[0].encode(), "4 photos in 4 rows, not 5"),
        (TABLE.replace("p4", "p3").encode(), "4 photos in 5 rows, not 5"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        (TABLE.replace("Ann", "").encode(), "no Author .* for p0"),
    ],
    ids=["short", "repeated", "cp1252", "uncredited"],
)
def test_another_list_of_photos_is_refused(flickr, tmp_path, content, cause):
    (flickr / "images.csv").write_bytes(content)
    refused("photos", flickr, tmp_path, cause)
