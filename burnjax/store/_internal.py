"""What the other packages may use of `store`, besides its public names."""

from burnjax.store.files import read_file, writer_for
from burnjax.store.formats.safetensors_file import read_tensors, write_tensors
from burnjax.store.load_plan import selected

__all__ = ["read_file", "read_tensors", "selected", "write_tensors", "writer_for"]
