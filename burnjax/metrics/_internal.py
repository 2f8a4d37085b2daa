"""What the other packages may use of `metrics`, besides its public names."""

from burnjax.metrics.accumulator import Totals, plain_value
from burnjax.metrics.base import RowMetric, joined_rows
from burnjax.metrics.entities import are_entity_tags
from burnjax.metrics.labels import batch_sums
from burnjax.metrics.loss import Mean
from burnjax.metrics.retrieval import are_paired
from burnjax.metrics.text import score_sequences
