"""Images that a table lists, with their targets."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from burnjax import data
from burnjax.core import InputError
from burnjax.data._internal import IMAGE_SUFFIXES, Encoded, file_groups, image_datasets
from burnjax.run.config.data.base import DataRequirements, PreparedData, Unlabelled
from burnjax.run.config.data.images import ImageFiles, max_pixel_of, pixel_facts, processed
from burnjax.run.config.data.tabular import TableSection
from burnjax.run.config.types import IsPath
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.texts import texts_of


class ImageTable(TableSection, ImageFiles):
    """A table, one of whose columns holds the paths of images. It has the keys of `csv` too."""

    image: str | None = Field(
        default=None, description="That column. By default, the one whose cells end like images."
    )
    image_dir: Annotated[str | None, IsPath()] = Field(
        default=None, description="Where those paths start. By default, in the table's folder."
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        table = self._prepare_table(requirements, self._find_paths, self._find_duplicates)
        listed = {
            split: (self._paths(rows, Path(self._held_out.get(split) or self.path)), rows.targets)
            for split, rows in table.splits.items()
        }
        sets, notes = image_datasets(listed, **self._shape_options(requirements))
        processor = self._processor(requirements)
        sets = {split: processed(images, processor) for split, images in sets.items()}
        facts = {"bit_depth": sets["train"].depth, "image_processor": processor}
        prepared = self._prepared(table, pixel_facts(sets["train"]) | facts)
        return dataclasses.replace(
            prepared,
            splits=sets,
            contents=[*prepared.contents, *(x for each in sets.values() for x in each.paths)],
            notes=[*prepared.notes, *notes],
            max_pixel=max_pixel_of(sets["train"]),
        )

    def _find_paths(self, table: Any, columns: list[Any], asked: object) -> Any:
        if self.image is not None:
            return table.column(self.image, "data.image names")
        found = [x for x in columns if any(c.lower().endswith(IMAGE_SUFFIXES) for c in x.sample)]
        if len(found) != 1:
            raise InputError(
                f"{table.path} has {len(found)} columns with paths such as cat.png, but expected "
                "one. Name it in data.image."
            )
        return found[0]

    def _find_duplicates(self, column: Any) -> Any:
        cells = column.as_words.text.to_pylist()
        return file_groups(image_files(cells, column.lines, column.path, self.image_dir))

    def _paths(self, rows: data.TableDataset, table: Path) -> list[Path]:
        return image_files(texts_of(rows), rows.lines, table, self.image_dir)

    def _items(self, found: Encoded, preprocessing: Preprocessing) -> tuple[Any, Sequence[str]]:
        channels, height, width = preprocessing.input_shape
        listed = {"new": (self._paths(found.dataset, found.table.path), found.dataset.targets)}
        sets, notes = image_datasets(listed, (height, width), channels, preprocessing.bit_depth)
        return processed(sets["new"], preprocessing.image_processor), [*found.notes, *notes]

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
            return ImageFiles.read_unlabelled(self, path, preprocessing, given)
        return super().read_unlabelled(path, preprocessing, given)


def image_files(cells: Any, lines: Any, table: Path, image_dir: str | None) -> list[Path]:
    folder, paths = Path(image_dir or table.parent), []
    for cell, line in zip(cells, lines, strict=True):
        path = folder / cell.replace("\\", "/")
        alike = (f"{path}{suffix}" for suffix in ("", *IMAGE_SUFFIXES))  # Ids often lack one.
        if (found := next(filter(os.path.isfile, alike), None)) is None:
            raise InputError(
                f"{table}: row {line} lists {cell!r:.60}, but {folder} has no such file. "
                "Correct the row, or set data.image_dir to the folder of the images."
            )
        paths.append(Path(found))
    return paths
