"""What the other packages may use of `store`, besides its public names."""

from burnjax.store.adapters import tensor_specs
from burnjax.store.adapters.tensor_spec import TensorSpec
from burnjax.store.api import filled, lazy_tensor, load_views
from burnjax.store.files import read_file, writer_for
from burnjax.store.formats.marks import checksum
from burnjax.store.formats.safetensors_file import read_tensors, write_tensors
from burnjax.store.formats.streaming import LazyTensor
from burnjax.store.load_plan import plan_with, selected, under
