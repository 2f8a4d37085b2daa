"""What the other packages may use of `data`, besides its public names."""

from burnjax.data.npz import load_npz_inputs
from burnjax.data.standardization import Statistic, mean_and_std
from burnjax.data.tabular import Encoder, FileOptions, TableOptions, prepare_table, write_csv
from burnjax.data.tabular.targets import RegressionTarget
from burnjax.data.task_inference import array_classes, class_name, dataset_classes
from burnjax.data.text.tokenizers import TOKENIZER_NAMES, PretrainedTokenizer, make_tokenizer
from burnjax.data.vision.image_folder import load_labelled_images

__all__ = [
    "TOKENIZER_NAMES",
    "Encoder",
    "FileOptions",
    "PretrainedTokenizer",
    "RegressionTarget",
    "Statistic",
    "TableOptions",
    "array_classes",
    "class_name",
    "dataset_classes",
    "load_labelled_images",
    "load_npz_inputs",
    "make_tokenizer",
    "mean_and_std",
    "prepare_table",
    "write_csv",
]
