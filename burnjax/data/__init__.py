"""Datasets, and the loader that turns them into batches."""

from burnjax.data.augmentation import Augmentation
from burnjax.data.batchers import PaddingBatcher
from burnjax.data.datasets import (
    ArrayDataset,
    Dataset,
    LabelledImages,
    SelectionDataset,
    Splits,
    stratified_split,
)
from burnjax.data.idx import load_idx
from burnjax.data.image_folder import load_image_folder, load_images
from burnjax.data.images import ImageDataset
from burnjax.data.loader import DataLoader
from burnjax.data.npz import load_npz
from burnjax.data.sources import load_digits, load_fashion_mnist, load_mnist
from burnjax.data.text import Corpus, load_text
from burnjax.data.tokenizers import (
    ByteTokenizer,
    CharacterTokenizer,
    Tokenizer,
    WordTokenizer,
    load_tokenizer,
)
from burnjax.data.transforms import (
    ComposedDataset,
    MapperDataset,
    PartialDataset,
    SamplerDataset,
    ShuffledDataset,
    WindowsDataset,
)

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
    "LabelledImages",
    "MapperDataset",
    "PaddingBatcher",
    "PartialDataset",
    "SamplerDataset",
    "SelectionDataset",
    "ShuffledDataset",
    "Splits",
    "Tokenizer",
    "WindowsDataset",
    "WordTokenizer",
    "load_digits",
    "load_fashion_mnist",
    "load_idx",
    "load_image_folder",
    "load_images",
    "load_mnist",
    "load_npz",
    "load_text",
    "load_tokenizer",
    "stratified_split",
]
