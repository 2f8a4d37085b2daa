"""What the other packages may use of `metrics`, besides its public names."""

from burnjax.metrics.accumulator import Totals
from burnjax.metrics.labels import batch_sums
from burnjax.metrics.loss import Mean
