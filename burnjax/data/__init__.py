"""Datasets, and the loader that turns them into batches."""

import importlib
from typing import TYPE_CHECKING

from burnjax.data.audio import load_audio
from burnjax.data.chat.packing import packing_loader
from burnjax.data.chat.template import tokenize_chat, tokenize_prompt
from burnjax.data.collate import PaddingBatcher
from burnjax.data.datasets import (
    ArrayDataset,
    Dataset,
    LabelledImages,
    SelectionDataset,
    Splits,
    stratified_split,
)
from burnjax.data.loader import DataLoader
from burnjax.data.npz import load_npz
from burnjax.data.tabular.dataset import TableDataset
from burnjax.data.text.corpus import Corpus, load_text
from burnjax.data.text.hub_tokenizers import load_tokenizer
from burnjax.data.text.token_files import load_tokens
from burnjax.data.text.tokenizers import (
    ByteTokenizer,
    CharacterTokenizer,
    Tokenizer,
    WordTokenizer,
)
from burnjax.data.views import (
    ComposedDataset,
    MapperDataset,
    PartialDataset,
    SamplerDataset,
    ShuffledDataset,
    WindowsDataset,
)
from burnjax.data.vision.augmentation import Augmentation
from burnjax.data.vision.digits import load_digits
from burnjax.data.vision.idx import load_idx
from burnjax.data.vision.mnist import load_fashion_mnist, load_mnist

__all__ = [
    "ArrayDataset",
    "Augmentation",
    "ByteTokenizer",
    "CharacterTokenizer",
    "ComposedDataset",
    "Corpus",
    "DataLoader",
    "Dataset",
    "ImageDataset",
    "ImageProcessor",
    "LabelledImages",
    "MapperDataset",
    "PaddingBatcher",
    "PartialDataset",
    "SamplerDataset",
    "SelectionDataset",
    "ShuffledDataset",
    "Splits",
    "TableDataset",
    "TableSplits",
    "Tokenizer",
    "WindowsDataset",
    "WordTokenizer",
    "load_audio",
    "load_digits",
    "load_fashion_mnist",
    "load_idx",
    "load_image_folder",
    "load_image_processor",
    "load_images",
    "load_mnist",
    "load_npz",
    "load_table",
    "load_text",
    "load_tokenizer",
    "load_tokens",
    "packing_loader",
    "stratified_split",
    "tokenize_chat",
    "tokenize_prompt",
]

if TYPE_CHECKING:
    from burnjax.data.tabular.loading import TableSplits, load_table
    from burnjax.data.vision.image_folder import load_image_folder, load_images
    from burnjax.data.vision.images import ImageDataset
    from burnjax.data.vision.processors import ImageProcessor, load_image_processor
else:
    # These load on first use, so that a program without tables or images needs no Arrow or Pillow.
    _LAZY = {
        "ImageDataset": "vision.images",
        "ImageProcessor": "vision.processors",
        "TableSplits": "tabular.loading",
        "load_image_folder": "vision.image_folder",
        "load_image_processor": "vision.processors",
        "load_images": "vision.image_folder",
        "load_table": "tabular.loading",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
