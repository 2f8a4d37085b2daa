"""Reading an ONNX file, with its functions inlined and in an opset that the table knows."""

from pathlib import Path

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError

from burnjax.core import InputError
from burnjax.onnx.importer.graph import STANDARD_DOMAINS
from burnjax.onnx.importer.ops import MIN_OPSET

_ONNX_ERRORS = (onnx.checker.ValidationError, onnx.version_converter.ConvertError, RuntimeError)


def read_model(path: Path) -> tuple[onnx.ModelProto, int]:
    """Return the model, still without its external data, and its opset."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}.") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise InputError("it is truncated, or no ONNX model. Download or export it again.")
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except _ONNX_ERRORS as error:
            raise InputError(f"its functions cannot be inlined: {error}") from None
    versions = (x.version for x in model.opset_import if x.domain in STANDARD_DOMAINS)
    opset = next(versions, MIN_OPSET)
    if opset > onnx.defs.onnx_opset_version():
        raise InputError(f"its opset {opset} is newer than onnx {onnx.__version__}. Upgrade onnx.")
    if opset >= MIN_OPSET:
        return model, opset
    try:
        return onnx.version_converter.convert_version(model, MIN_OPSET), MIN_OPSET
    except (*_ONNX_ERRORS, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"its opset {opset} does not convert to {MIN_OPSET} ({error}). Export it again, in "
            f"opset {MIN_OPSET} or later."
        ) from None


def read_external_data(model: onnx.ModelProto, folder: Path) -> None:
    """onnx refuses a location that leads out of the folder."""
    try:
        onnx.load_external_data_for_model(model, str(folder))
    except (*_ONNX_ERRORS, OSError, ValueError) as error:
        raise InputError(
            f"its external data must be whole, in plain files within {folder}. {error}"
        ) from None
