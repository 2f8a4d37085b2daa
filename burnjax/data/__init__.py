"""Datasets, and the loader that turns them into batches."""

from burnjax.data.augmentation import Augmentation
from burnjax.data.batchers import PaddingBatcher
from burnjax.data.datasets import (
    ArrayDataset,
    Dataset,
    LabelledImages,
    SelectionDataset,
    stratified_split,
)
from burnjax.data.idx import load_idx
from burnjax.data.loader import DataLoader
from burnjax.data.sources import load_digits, load_fashion_mnist, load_mnist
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
    "ComposedDataset",
    "DataLoader",
    "Dataset",
    "LabelledImages",
    "MapperDataset",
    "PaddingBatcher",
    "PartialDataset",
    "SamplerDataset",
    "SelectionDataset",
    "ShuffledDataset",
    "WindowsDataset",
    "load_digits",
    "load_fashion_mnist",
    "load_idx",
    "load_mnist",
    "stratified_split",
]
