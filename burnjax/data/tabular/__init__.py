"""Tables as training data. Nothing here is public: runs reach it through `data.kind = "csv"`.

`reading` turns a file into a `Table` of text cells, `inference` and `targets` decide what the
columns are, and an `Encoder`, fitted on the training rows, turns any such table into a dataset.
"""

from burnjax.data.tabular.dataset import TableDataset
from burnjax.data.tabular.encoder import Encoder
from burnjax.data.tabular.options import FileOptions, TableOptions
from burnjax.data.tabular.prepare import PreparedTable, prepare_table
from burnjax.data.tabular.reading import read_table
from burnjax.data.tabular.writing import write_csv

__all__ = [
    "Encoder",
    "FileOptions",
    "PreparedTable",
    "TableDataset",
    "TableOptions",
    "prepare_table",
    "read_table",
    "write_csv",
]
