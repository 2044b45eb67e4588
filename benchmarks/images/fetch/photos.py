"""Flickr photos under CC BY 2.0, each with its ImageNet class, author and source.

The organizers of the NIPS 2017 adversarial competition chose and labelled them (Kurakin et al.,
2018). The source is the copy in `ZhengyuZhao/Targeted-Transfer`.
"""

import csv
import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.images.fetch.output import Output, checksum
from benchmarks.images.fetch.source import Files, SourceError, open_source

URL = "https://github.com/ZhengyuZhao/Targeted-Transfer/archive/refs/heads/main.zip"
TOTAL, KEPT = 1000, 640
SEED = 7
SIDE = 224
CLASSES = 1000
COLUMNS = ("ImageId", "TrueLabel", "Author", "OriginalLandingURL")


class Photo(NamedTuple):
    """A row of `labels.csv`."""

    file: str
    label: int
    author: str
    source: str


def _unescaped(author: str) -> str:
    """The source spells each byte of a letter outside ASCII as a backslash and an octal number."""
    content = re.sub(rb"\\([23][0-7]{2})", lambda code: bytes([int(code[1], 8)]), author.encode())
    try:
        return content.decode()
    except UnicodeDecodeError:
        return author


def _photo(row: Mapping[str, str], line: int) -> Photo:
    name, label, author, page = (row[column].strip() for column in COLUMNS)
    if not name:
        raise SourceError(f"line {line} of images.csv has no ImageId")
    if not label.isdecimal() or not 1 <= int(label) <= CLASSES:
        raise SourceError(
            f"line {line} of images.csv has TrueLabel {label!r}, not a number from 1 to {CLASSES}"
        )
    return Photo(f"{name}.jpg", int(label) - 1, _unescaped(author), page)


def read_table(text: str) -> list[Photo]:
    """The rows of the source's `images.csv`, in its order."""
    reader = csv.reader(io.StringIO(text, newline=""), strict=True)
    try:
        lines = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise SourceError(f"line {reader.line_num} of images.csv is not CSV ({error})") from error
    header = [cell.strip() for cell in lines[0][1]] if lines else []
    for column in COLUMNS:
        if header.count(column) != 1:
            raise SourceError(f"images.csv needs one {column} in a first line separated by commas")
    photos = []
    for line, cells in lines[1:]:
        if len(cells) != len(header):
            raise SourceError(
                f"line {line} of images.csv has {len(cells)} cells, not {len(header)}"
            )
        photos.append(_photo(dict(zip(header, cells, strict=True)), line))
    return photos


def _chosen(photos: Sequence[Photo]) -> list[Photo]:
    distinct = len({photo.file for photo in photos})
    if len(photos) != TOTAL or distinct != TOTAL:
        raise SourceError(f"images.csv has {distinct} photos in {len(photos)} rows, not {TOTAL}")
    order = np.random.default_rng(SEED).permutation(TOTAL)
    chosen = [photos[row] for row in order[:KEPT]]
    for photo in chosen:
        if not photo.author or not photo.source:
            raise SourceError(f"images.csv has no Author or OriginalLandingURL for {photo.file}")
    return chosen


def _jpeg(files: Files, photo: Photo) -> bytes:
    name = photo.file.removesuffix(".jpg")
    image = files.image(f"images/{name}.png").convert("RGB")
    resized = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    content = io.BytesIO()
    resized.save(content, "JPEG", quality=95, subsampling="4:4:4")
    return content.getvalue()


def _zip(photos: Sequence[Photo], jpegs: Sequence[bytes]) -> bytes:
    table = io.StringIO()
    csv.writer(table).writerows([Photo._fields, *photos])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for photo, jpeg in zip(photos, jpegs, strict=True):
            archive.writestr(photo.file, jpeg)
        archive.writestr("labels.csv", table.getvalue())
    return content.getvalue()


def _checksum(photos: Sequence[Photo], jpegs: Sequence[bytes]) -> str:
    """Covers what a benchmark sees: the decoded pixels and the labels."""
    x = np.stack([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs])
    y = np.array([photo.label for photo in photos], np.int32)
    return checksum({"x": x, "y": y})


def build(source: str) -> list[Output]:
    with open_source(source, "images.csv") as files:
        photos = _chosen(read_table(files.text("images.csv")))
        jpegs = [_jpeg(files, photo) for photo in photos]
    return [Output("photos.zip", _zip(photos, jpegs), _checksum(photos, jpegs))]
