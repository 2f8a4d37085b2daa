"""Write the files that `configs/` trains on into `data/`, as a user might have them.

python examples/sample_data.py tables     # needs scikit-learn
python examples/sample_data.py images     # Fashion-MNIST, downloaded if it is not installed
python examples/sample_data.py fortunes   # needs Debian's fortunes
python examples/sample_data.py bible      # needs Debian's bible-kjv
python examples/sample_data.py chats      # made up by this script, like its preferences and prompts
"""

import argparse
import csv
import json
import random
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
GOODS = ("apples", "pears", "lemons", "onions", "eggs", "bagels", "carrots", "peaches", "limes")
NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
REQUESTS = (
    "I would like {}.",
    "Please send {} by Friday.",
    "Can I get {}?",
    "We are out of food. Bring {}.",
)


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


def write_json_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def chats(out: Path) -> None:
    """Orders to turn into JSON, and sums to work out."""
    rng = random.Random(0)

    def order(most: int) -> tuple[str, dict[str, int]]:
        counts = {name: rng.randint(2, 9) for name in rng.sample(GOODS, rng.randint(1, most))}
        wishes = " and ".join(f"{NUMBERS[count]} {name}" for name, count in counts.items())
        return rng.choice(REQUESTS).format(wishes), counts

    def conversation() -> dict[str, Any]:
        messages = []
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            request, counts = order(4)
            messages.append({"role": "user", "content": request})
            messages.append({"role": "assistant", "content": json.dumps(counts)})
        return {"messages": messages}

    def preference() -> dict[str, Any]:
        request, counts = order(3)
        wrong = counts | {
            (name := rng.choice([*counts])): 2 + (counts[name] + rng.randint(-1, 5)) % 8
        }
        return {"prompt": request, "chosen": json.dumps(counts), "rejected": json.dumps(wrong)}

    sums = rng.sample([(a, b) for a in range(2, 30) for b in range(2, 30)], 200)
    write_json_lines(out / "chats.jsonl", (conversation() for _ in range(300)))
    write_json_lines(out / "preferences.jsonl", (preference() for _ in range(300)))
    write_json_lines(
        out / "prompts.jsonl", ({"prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in sums)
    )


if __name__ == "__main__":
    writers = {each.__name__: each for each in (tables, images, fortunes, bible, chats)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=writers)
    out = Path(__file__).parents[1] / "data"
    for name in parser.parse_args().names:
        out.mkdir(exist_ok=True)
        writers[name](out)
