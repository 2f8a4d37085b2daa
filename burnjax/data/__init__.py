"""Datasets, and the loader that turns them into batches."""

from burnjax.data.datasets import ArrayDataset, LabelledImages, stratified_split
from burnjax.data.idx import load_idx
from burnjax.data.loader import DataLoader
from burnjax.data.sources import load_digits, load_fashion_mnist, load_mnist

__all__ = [
    "ArrayDataset",
    "DataLoader",
    "LabelledImages",
    "load_digits",
    "load_fashion_mnist",
    "load_idx",
    "load_mnist",
    "stratified_split",
]
