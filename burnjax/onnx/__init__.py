"""ONNX export and import. They need the extra `burnjax[onnx]`."""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "burnjax.onnx needs the onnx package. Install it with `pip install 'burnjax[onnx]'`."
    ) from error

from burnjax.onnx.exporter.api import export
from burnjax.onnx.importer.model import load

__all__ = ["export", "load"]
