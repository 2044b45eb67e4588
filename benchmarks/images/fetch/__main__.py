"""Builds the image files of the data folder from their public sources."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import write_whole
from benchmarks.images.fetch import camvid, cifar, photos
from benchmarks.images.fetch.output import Output
from benchmarks.images.fetch.source import SourceError


class DataSet(NamedTuple):
    url: str
    build: Callable[[str], list[Output]]
    credit: str


SETS = {
    "cifar10": DataSet(cifar.URL_10, cifar.build_10, "CIFAR-10: cite Krizhevsky (2009)."),
    "cifar100": DataSet(cifar.URL_100, cifar.build_100, "CIFAR-100: cite Krizhevsky (2009)."),
    "camvid": DataSet(
        camvid.URL,
        camvid.build,
        "CamVid: made and labelled by Brostow, Fauqueur and Cipolla. Research use only.",
    ),
    "photos": DataSet(
        photos.URL,
        photos.build,
        "Photos: labelled by Kurakin et al. (2018). CC BY 2.0: credit the authors in labels.csv.",
    ),
}
# The checksums of the files behind the committed results.
CHECKSUMS = {
    "cifar10_train.npz": "0834c500947eb05a",
    "cifar10_test.npz": "f08d139283281f09",
    "cifar100_test.npz": "ddf993c3ada8fbab",
    "camvid.npz": "33a4b80c46587ee2",
    "photos.zip": "8e039deb44228562",
}


def _write(output: Output, data: Path) -> None:
    path = data / output.name
    try:
        write_whole(path, output.content)
    except OSError as error:
        raise SystemExit(f"Cannot write {path}: {error}. Pass another folder as --data.") from error
    expected = CHECKSUMS[output.name]
    if output.checksum == expected:
        print(f"{path}: the very data behind the committed results.")
    else:
        print(
            f"{path}: written, but its checksum is {output.checksum} and that of the data behind "
            f"the committed results is {expected}. Figures may differ slightly."
        )


def fetch(name: str, source: str, data: Path) -> None:
    data_set = SETS[name]
    try:
        outputs = data_set.build(source)
    except SourceError as error:
        raise SystemExit(
            f"Cannot build {name} from {source}: {error}. Download {data_set.url} and pass the "
            f"file, or the folder that it unpacks to, as --{name}."
        ) from error
    for output in outputs:
        _write(output, data)
    print(data_set.credit)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder to fill")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    for name, data_set in SETS.items():
        parser.add_argument(
            f"--{name}",
            default=data_set.url,
            metavar="SOURCE",
            help="a folder, or the path or URL of an archive (default: %(default)s)",
        )
    args = parser.parse_args(arguments)
    for name in args.sets:
        fetch(name, getattr(args, name), args.data)


if __name__ == "__main__":
    main()
