"""Write the files that `configs/` trains on into `data/`, as a user might have them.

python examples/sample_data.py tables     # needs scikit-learn
python examples/sample_data.py images     # Fashion-MNIST, downloaded if it is not installed
python examples/sample_data.py fortunes   # needs Debian's fortunes
python examples/sample_data.py bible      # needs Debian's bible-kjv
"""

import argparse
import csv
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from burnjax import data

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("computers", "politics", "science", "songs-poems", "zippy")
IMAGES_A_CLASS = {"train": 300, "test": 100}


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def tables(out: Path) -> None:
    from sklearn import datasets

    cancer, diabetes = datasets.load_breast_cancer(), datasets.load_diabetes()
    for name, table, target, values in (
        ("breast_cancer", cancer, "diagnosis", cancer.target_names[cancer.target]),
        ("diabetes", diabetes, "progression", diabetes.target),
    ):
        rows = ([*row, value] for row, value in zip(table.data, values, strict=True))
        write_csv(out / f"{name}.csv", [*table.feature_names, target], rows)


def images(out: Path) -> None:
    fashion = data.load_fashion_mnist()
    for split, count in IMAGES_A_CLASS.items():
        pixels, labels = getattr(fashion, split).arrays
        for label, name in enumerate(fashion.classes):
            folder = out / "fashion" / split / name.replace("/", " or ")
            folder.mkdir(parents=True, exist_ok=True)
            for index in np.flatnonzero(labels == label)[:count]:
                Image.fromarray(pixels[index, 0]).save(folder / f"{index}.png")


def fortunes(out: Path) -> None:
    rows = [
        [" ".join(text.split()), topic]
        for topic in TOPICS
        for text in (FORTUNES / topic).read_text("utf-8").split("\n%\n")
        if text.strip()
    ]
    write_csv(out / "fortunes.csv", ["text", "topic"], rows)


def bible(out: Path) -> None:
    """The New Testament of the King James Version, a verse a line."""
    lines = subprocess.check_output(["bible", "-f", "Mat1:1-Rev22:21"], text=True).splitlines()
    (out / "bible.txt").write_text("".join(f"{line.partition(' ')[2]}\n" for line in lines))


if __name__ == "__main__":
    writers = {each.__name__: each for each in (tables, images, fortunes, bible)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=writers)
    out = Path(__file__).parents[1] / "data"
    for name in parser.parse_args().names:
        out.mkdir(exist_ok=True)
        writers[name](out)
