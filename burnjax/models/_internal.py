"""What the other packages may use of `models`, besides its public names."""

from burnjax.models.family import FAMILIES
from burnjax.models.hub import Pretrained, find_pretrained
