"""Reads the files of a source: a folder, or a zip or tar.gz archive at a path or a URL."""

import gzip
import http.client
import io
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from PIL import Image

Readers = Mapping[str, Callable[[], bytes]]

_UNREADABLE = (
    OSError,
    EOFError,
    http.client.HTTPException,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class SourceError(Exception):
    """What is wrong with a source. The command adds the remedy."""


class Files:
    """The files in and below the folder that holds `landmark`, however deep that folder lies."""

    def __init__(self, readers: Readers, landmark: str) -> None:
        found = sorted(path for path in readers if f"/{path}".endswith(f"/{landmark}"))
        if not found:
            raise SourceError(f"it holds no {landmark}")
        if len(found) > 1:
            raise SourceError(f"it holds more than one {landmark}: {found[0]} and {found[1]}")
        self._readers = readers
        self._folder = found[0].removesuffix(Path(landmark).name)

    def read(self, name: str) -> bytes:
        path = self._folder + name
        if path not in self._readers:
            raise SourceError(f"{path} is missing")
        try:
            return self._readers[path]()
        except _UNREADABLE as error:
            raise SourceError(f"{name} cannot be read ({error})") from error

    def text(self, name: str) -> str:
        try:
            return self.read(name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise SourceError(f"{name} is not UTF-8 text") from error

    def image(self, name: str) -> Image.Image:
        content = io.BytesIO(self.read(name))
        try:
            image = Image.open(content)
            image.load()
        except (OSError, SyntaxError) as error:  # Pillow calls a broken PNG a SyntaxError.
            raise SourceError(f"{name} is not a whole image") from error
        return image


@contextmanager
def open_source(source: str, landmark: str) -> Iterator[Files]:
    with ExitStack() as stack:
        try:
            readers = _readers(source, stack)
        except _UNREADABLE as error:
            raise SourceError(f"it cannot be read ({error})") from error
        yield Files(readers, landmark)


def _readers(source: str, stack: ExitStack) -> Readers:
    if "://" in source:
        download = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        _download(source, download)
        return _archive(download)
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return {file.as_posix(): file.read_bytes for file in path.rglob("*")}
    return _archive(stack.enter_context(path.open("rb")))


def _download(url: str, file: IO[bytes]) -> None:
    print(f"Downloading {url}", flush=True)
    with urllib.request.urlopen(url, timeout=60) as response:
        shutil.copyfileobj(response, file)
    file.seek(0)


def _archive(file: IO[bytes]) -> Readers:
    magic = file.read(2)
    file.seek(0)
    try:
        if magic == b"PK":
            archive = zipfile.ZipFile(file)
            return {name: partial(archive.read, name) for name in archive.namelist()}
        if magic == b"\x1f\x8b":
            return _tar(file)
    except _UNREADABLE as error:
        raise SourceError(f"the archive is cut short or damaged ({error})") from error
    raise SourceError("it is not a folder, a zip archive or a tar.gz archive")


def _tar(file: IO[bytes]) -> Readers:
    """Holds the members in memory, since a gzip stream is slow to read out of order."""
    readers = {}
    with gzip.open(file) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            content = archive.extractfile(member) if member.isfile() else None
            if content is not None:
                readers[member.name] = partial(bytes, content.read())
        stream.read()  # gzip verifies its checksum only at the end.
    return readers
