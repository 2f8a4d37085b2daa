"""What the other packages may use of `data`, besides its public names."""

from burnjax.data.audio import (
    AUDIO_SUFFIXES,
    audio_seconds,
    feature_extractor,
    feature_extractor_settings,
    log_mel,
)
from burnjax.data.chat.messages import COLUMNS as CHAT_COLUMNS, Chat, chat_of, pair_of, prompt_of
from burnjax.data.chat.packing import only_item
from burnjax.data.chat.template import ChatTemplate, marked
from burnjax.data.duplicates import (
    array_groups,
    duplicates_note,
    equal_groups,
    file_groups,
    grouped_split,
)
from burnjax.data.npz import load_npz_inputs
from burnjax.data.standardization import Statistic, mean_and_std
from burnjax.data.tabular.categories import identity, truth
from burnjax.data.tabular.encoder import Encoded, Encoder
from burnjax.data.tabular.inference import find_text
from burnjax.data.tabular.options import DEFAULT_MISSING, VERSION, FileOptions, TableOptions
from burnjax.data.tabular.prepare import PreparedTable, prepare_table
from burnjax.data.tabular.reading import read_table
from burnjax.data.tabular.records import read_records
from burnjax.data.tabular.table import Column, Table, listed, show
from burnjax.data.tabular.targets import Classes, Labels, RegressionTargets
from burnjax.data.tabular.typed import from_rows
from burnjax.data.tabular.writing import write_csv
from burnjax.data.task_inference import array_classes, class_name, dataset_classes
from burnjax.data.text.corpus import read_corpus
from burnjax.data.text.hub_tokenizers import TOKENIZER_NAMES, make_tokenizer, read_tokenizer
from burnjax.data.text.token_files import TokenDtype, metadata_path
from burnjax.data.text.tokenizers import UNSPACED, PretrainedTokenizer
from burnjax.data.text.tokenizing import Documents, write_tokens
from burnjax.data.vision.image_folder import image_datasets, load_labelled_images, read_image_folder
from burnjax.data.vision.images import SUFFIXES as IMAGE_SUFFIXES, inspect_images
