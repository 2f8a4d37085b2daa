"""Tables of matching pairs, for a contrastive loss: of two texts, or of an image and a text."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from burnjax import data
from burnjax._utils.logging import logger
from burnjax.core import InputError
from burnjax.data._internal import (
    IMAGE_SUFFIXES,
    Column,
    Table,
    file_groups,
    inspect_images,
    listed,
)
from burnjax.models._internal import EmbedderConfig, Pretrained, text_settings
from burnjax.run import texts
from burnjax.run.config.data.base import DataRequirements, PreparedData, Unlabelled
from burnjax.run.config.data.image_table import image_files
from burnjax.run.config.data.sequence_table import SequenceTable, texts_in, tokenizer_facts
from burnjax.run.config.types import IsPath
from burnjax.run.examples import width_for
from burnjax.run.preprocessing import Preprocessing
from burnjax.run.provenance import digest
from burnjax.run.tasks import TASKS, task_of
from burnjax.run.tasks.embedding import Pair

_NO_TOKENS = np.zeros(0, np.int32)
_JUDGEMENTS = ("label", "score", "negative", "relevance", "similarity")


class _Pairs(SequenceTable):
    def _labelled(self, table: Table, preprocessing: Preprocessing) -> list[Any]:
        used = [self._column(table, key).name for key in self._usual_names]
        unread = (x.name for x in table.others(used))
        if names := [x for x in unread if x.lower().startswith(_JUDGEMENTS)]:
            logger.warning(
                f"Every row of {table.path} counts as a matching pair, and {listed(names)} is not "
                "read. Delete the rows that do not match."
            )
        return super()._labelled(table, preprocessing)

    def _unlabelled(
        self, table: Table, preprocessing: Preprocessing, origins: dict[str, Any]
    ) -> Unlabelled:
        """Without a column of the first side, read the second side's, or else one of texts."""
        first, second = self._usual_names
        fallbacks = [(self._names(second), "document_prefix"), (["text"], "query_prefix")]
        for names, prefix in () if any(map(table.find, self._names(first))) else fallbacks:
            if column := next(filter(None, map(table.find, names)), None):
                options = {"query": column.name, "query_prefix": getattr(self, prefix, None)}
                section = TextPairs.from_dict({"path": self.path, "keep": self.keep, **options})
                return section._unlabelled(table, preprocessing, origins)
        return super()._unlabelled(table, preprocessing, origins)

    def _limit(self, source: Pretrained, needs: DataRequirements, *others: int | None) -> int:
        config = source.config(next(iter(source.family.architectures.values())))
        own = source.family.max_length(config) or config.max_positions
        return needs.max_length or min(filter(None, (own, *others)))


class TextPairs(_Pairs):
    """A table of [texts that belong together](embeddings.md#tuning-on-text-pairs)."""

    _usual_names: ClassVar[Mapping[str, Sequence[str]]] = {
        "query": ("query", "anchor", "question"),
        "document": ("document", "positive", "passage", "answer"),
    }
    _task: ClassVar[str] = "text_embedding"
    _example_model: ClassVar[str] = "sentence-transformers/all-MiniLM-L6-v2"

    query: str | None = Field(
        default=None,
        description="The column of queries. By default, the one named `query`, `anchor` or "
        "`question`.",
    )
    document: str | None = Field(
        default=None,
        description="The column of what they should find. By default, the one named `document`, "
        "`positive`, `passage` or `answer`.",
    )
    query_prefix: str | None = Field(
        default=None,
        description="Goes before each query, as E5's `query: ` does. By default, the model's "
        "default prompt, if it has one.",
    )
    document_prefix: str | None = Field(default=None, description="Likewise for each document.")

    def _preprocessing(self, tables: Sequence[Table], needs: DataRequirements) -> Preprocessing:
        source = needs.pretrained
        assert source is not None
        if not issubclass(source.family.config_class, EmbedderConfig):
            raise InputError(
                f"model.pretrained is a {source.family.model_type} model, which has no embed. Use "
                f'an encoder such as "{self._example_model}", or a decoder such as Qwen3.'
            )
        settings, facts = text_settings(source.files), tokenizer_facts(needs.tokenizer)
        if settings.lowercase:
            own = facts["tokenizer"]["settings"]
            steps = [{"type": "Lowercase"}, *filter(None, [own.get("normalizer")])]
            own["normalizer"] = {"type": "Sequence", "normalizers": steps}
        shape = (self._limit(source, needs, settings.max_length),)
        return Preprocessing(self._task, input_shape=shape, prompt=settings.prompt, **facts)

    def _examples(
        self, inputs: Column, targets: Column | None, preprocessing: Preprocessing
    ) -> list[Any]:
        queries, are_cut = _tokens(inputs, self.query_prefix, preprocessing)
        if targets is None:
            return [Pair(x, is_truncated=cut) for x, cut in zip(queries, are_cut, strict=True)]
        rows = zip(
            queries, are_cut, *_tokens(targets, self.document_prefix, preprocessing), strict=True
        )
        return [Pair(x, labels=y, is_truncated=cut or too) for x, cut, y, too in rows]

    def _duplicates(self, examples: Sequence[Any]) -> Any:
        """A query's rows stay together, and so do a pair and its reverse."""
        numbers: dict[Any, int] = {}
        keys = [(x.input_ids.tobytes(), x.labels.tobytes()) for x in examples]
        ends = [[numbers.setdefault(y, len(numbers)) for y in (x[0], frozenset(x))] for x in keys]
        queries, pairs = np.array(ends).T
        edges = coo_array((np.ones(len(ends)), (queries, pairs)), (len(numbers),) * 2)
        count, groups = connected_components(edges, directed=False)
        return groups[queries] if count < len(examples) else None

    def loader(
        self, dataset: Any, preprocessing: Preprocessing, batch_size: int, seed: int | None = None
    ) -> data.DataLoader:
        """Each pair of widths compiles, so the two sides' widths double together."""
        task: Any = task_of(preprocessing)
        sizes = np.array([[width_for(len(y)) for y in (x.input_ids, x.labels)] for x in dataset])
        usual = np.sort(sizes, 0)[len(sizes) // 2]

        def batcher(examples: Sequence[Any]) -> Any:
            longest = np.max([[len(x.input_ids), len(x.labels)] for x in examples], 0)
            times = (np.array([width_for(int(x)) for x in longest]) // usual).clip(1).max()
            return task.collate(examples, (times * usual).tolist())

        times = (sizes // usual).clip(1).max(1)
        loader = super().loader(dataset, preprocessing, batch_size, seed)
        return dataclasses.replace(
            loader, batcher=batcher, lengths=times if times.max() > 1 else None
        )


class ImageTextPairs(_Pairs):
    """A table of [images with their texts](embeddings.md#clip-and-siglip), for CLIP or SigLIP."""

    _usual_names: ClassVar[Mapping[str, Sequence[str]]] = {
        "image": ("image", "path", "file", "file_name", "image_path"),
        "text": ("text", "caption"),
    }
    _task: ClassVar[str] = "clip"  # Or "siglip", as the model decides.
    _example_model: ClassVar[str] = "google/siglip-base-patch16-224"

    image: str | None = Field(
        default=None,
        description="The column of paths. By default, the one named `image`, `path`, `file`, "
        "`file_name` or `image_path`.",
    )
    text: str | None = Field(
        default=None,
        description="The column of texts. By default, the one named `text` or `caption`.",
    )
    image_dir: Annotated[str | None, IsPath()] = Field(
        default=None, description="Where the paths start. By default, in the table's folder."
    )

    def prepare(self, requirements: DataRequirements) -> PreparedData:
        prepared = super().prepare(requirements)
        files = (pair.image for pairs in prepared.splits.values() for pair in pairs)
        return dataclasses.replace(prepared, items_digest=digest([prepared.items_digest, *files]))

    def _preprocessing(self, tables: Sequence[Table], needs: DataRequirements) -> Preprocessing:
        source = needs.pretrained
        assert source is not None
        heads = set(source.family.architectures.values())
        if not (tasks := [name for name in ("clip", "siglip") if heads & {*TASKS[name].heads}]):
            raise InputError(
                f"model.pretrained is a {source.family.model_type} model, but pairs of an image "
                f'and a text need a CLIP or a SigLIP, such as "{self._example_model}".'
            )
        if not (settings := source.files.image_processor()):
            source.files.first_of("preprocessor_config.json")
        if (shape := data.ImageProcessor(settings)._shape) != needs.image_shape:
            raise InputError(
                f"The model's image processor makes images of {shape}, but its config.json needs "
                f"{needs.image_shape}."
            )
        limit = self._limit(source, needs)
        facts = tokenizer_facts(needs.tokenizer)
        return Preprocessing(tasks[0], input_shape=(limit,), image_processor=settings, **facts)

    def _examples(
        self, inputs: Column, targets: Column | None, preprocessing: Preprocessing
    ) -> list[Any]:
        paths = image_files(texts_in(inputs), inputs.lines, inputs.path, self.image_dir)
        inspect_images(list(dict.fromkeys(paths)))
        if targets is None:
            return [Pair(_NO_TOKENS, image=path) for path in paths]
        rows = zip(paths, *_tokens(targets, None, preprocessing), strict=True)
        return [Pair(_NO_TOKENS, labels=x, is_truncated=cut, image=path) for path, x, cut in rows]

    def _duplicates(self, examples: Sequence[Any]) -> Any:
        return file_groups([pair.image for pair in examples])

    def read_unlabelled(
        self, path: Path, preprocessing: Preprocessing, given: Collection[str]
    ) -> Unlabelled:
        if not (path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES):
            return super().read_unlabelled(path, preprocessing, given)
        shape = data.ImageProcessor(preprocessing.image_processor or {})._shape
        images, notes = data.load_images([path], shape, depth=8)
        pairs = [Pair(_NO_TOKENS, image=x) for x in images.paths]
        return Unlabelled(pairs, {"input": list(map(str, images.paths))}, notes)

    def read_rows(self, rows: Any, preprocessing: Preprocessing) -> Unlabelled:
        is_bare = isinstance(rows, list | tuple) and all(isinstance(row, str) for row in rows)
        if is_bare or isinstance(rows, str):
            return TextPairs(path=self.path).read_rows(rows, preprocessing)
        return super().read_rows(rows, preprocessing)


def _tokens(
    column: Column, prefix: str | None, preprocessing: Preprocessing
) -> tuple[list[Any], list[bool]]:
    """Return each text's tokens, and whether it is truncated."""
    prefix = preprocessing.prompt if prefix is None else prefix
    row = preprocessing.text_tokenizer._row
    given = [prefix + text for text in texts_in(column)]
    whole = list(map(row, given))
    column.refuse(np.array([len(x) == 0 for x in whole]), "which has no tokens. Delete the row.")
    are_cut = texts.warn_of_truncation(np.array([*map(len, whole)]), preprocessing).tolist()
    limit, both = preprocessing.input_shape[0], zip(given, whole, are_cut, strict=True)
    return [row(text, limit) if cut else tokens for text, tokens, cut in both], are_cut
