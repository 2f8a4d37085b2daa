"""Writing a language model as a GGUF file."""

import contextlib
import dataclasses
import functools
import importlib
import json
import tempfile
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnjax import nn
from burnjax._utils.checks import check_choice
from burnjax._utils.files import move_with_companions
from burnjax._utils.hub_files import VOCABULARY_FILES, Files
from burnjax.core import InputError, Module
from burnjax.core.devices import to_numpy
from burnjax.core.flatten import FlatModule
from burnjax.models.assets import write_assets
from burnjax.models.family import FAMILIES, Family, head_of
from burnjax.models.gguf.architectures import Architecture
from burnjax.models.gguf.vocabulary import describe_tokenizer
from burnjax.models.saving import Described, family_and_config
from burnjax.models.weights import file_specs
from burnjax.store._internal import TensorSpec

_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
_SAMPLING = {
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
}


def save_gguf(model: Module, path: str | PathLike[str], *, dtype: str = "float32") -> None:
    """Write a language model for llama.cpp, with its tokenizer, chat template and stop tokens.

    LoRA adapters are merged. It needs the extra `burnjax[gguf]`.

    Args:
        model: A model from `from_pretrained`, so that it has a tokenizer.
        path: The file, which is replaced only once the new one is whole.
        dtype: That of the matrices: `"float32"`, `"float16"`, `"bfloat16"`, `"q8_0"` or `"q4_0"`.

    Raises:
        ValueError: llama.cpp lacks the model's family, one of its options, or its tokenizer.
    """
    if not isinstance(model, Module):
        raise TypeError(
            f"save_gguf got a {type(model).__name__} first, but expected (model, path)."
        )
    check_choice("save_gguf", "dtype", dtype, list(_TYPES))
    architecture, gguf = _architecture(*family_and_config(model)), _import_gguf()
    own = Described.of(model := nn.remove_parametrizations(model))
    kind, config = gguf.GGMLQuantizationType[_TYPES[dtype]], own.config

    writer = gguf.GGUFWriter(None, architecture.name)
    architecture.describe(writer, config)
    describe_tokenizer(writer, _tokenizer(own), config.vocab_size, config.stop_tokens)
    writer.add_file_type(
        gguf.LlamaFileType[f"{'ALL' if dtype == 'float32' else 'MOSTLY'}_{kind.name}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    given = config.generation.model_dump(exclude_defaults=True) if config.generation else {}
    for name in filter(given.__contains__, _SAMPLING):
        getattr(writer, f"add_sampling_{_SAMPLING[name]}")(given[name])
    _write(gguf, writer, _tensors(gguf, model, own, architecture), kind, Path(path))


def _architecture(family: Family, config: Any) -> Architecture:
    """A subclass of a family differs from it in ways that llama.cpp would not know of."""
    known = {name: vars(type(x)).get("_gguf") for name, x in FAMILIES.items()}
    architecture: Architecture | None = known.get(family.model_type)
    if architecture is None:
        names = ", ".join(name for name, x in known.items() if x)
        raise ValueError(
            f"It is a {family.model_type} model, but GGUF is written only for {names}."
        )
    if (head := head_of(family, config)) != "causal_lm":
        raise ValueError(f"The model has the head {head!r}, but GGUF needs 'causal_lm'.")
    return architecture


def _import_gguf() -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError:
        raise InputError(
            "GGUF needs the gguf package. Run `pip install 'burnjax[gguf]'`."
        ) from None


def _tokenizer(own: Described) -> Any:
    from burnjax.data._internal import read_tokenizer  # That module also loads Arrow.

    if not any(name in own.assets for name in VOCABULARY_FILES):
        raise ValueError(
            "The model has no tokenizer, which a GGUF file holds. Save both to one folder, and "
            "load that with from_pretrained."
        )
    with tempfile.TemporaryDirectory() as folder:
        write_assets(Path(folder), own.assets | {"config.json": json.dumps(own.fields).encode()})
        return read_tokenizer(Files(Path(folder)))


@dataclasses.dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    compute: Callable[[], NDArray[Any]]


def _tensors(gguf: Any, model: Module, own: Described, architecture: Architecture) -> list[_Tensor]:
    arrays = {leaf.id: leaf.array for leaf in FlatModule(model).variables()}
    number = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture.name)
    names = gguf.get_tensor_name_map(number, own.config.n_layers)

    def compute(spec: TensorSpec, name: str) -> NDArray[Any]:
        tensor = spec.join([to_numpy(arrays[id]) for id in spec.ids])
        return architecture.arranged(name, tensor, own.config)

    more = architecture.more_tensors(own.config)
    tensors = [_Tensor(name, x.shape, x.copy) for name, x in more.items()]
    for spec in file_specs(own.family, own.config, model, own.family.prefix):
        if all(id in arrays for id in spec.ids):  # Without a head, llama.cpp ties it.
            name = names.get_name(spec.name, (".weight", ".bias"))
            tensors.append(_Tensor(name, spec.shape, functools.partial(compute, spec, name)))
    return tensors


def _write(gguf: Any, writer: Any, tensors: list[_Tensor], kind: Any, path: Path) -> None:
    """Convert one tensor at a time, so that the weights are not held twice."""
    kinds = [_type_of(gguf, tensor, kind) for tensor in tensors]
    for tensor, own in zip(tensors, kinds, strict=True):
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, own)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), own)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with contextlib.closing(writer):
            writer.write_header_to_file(Path(folder, path.name))
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor, own in zip(tensors, kinds, strict=True):
                values = np.ascontiguousarray(tensor.compute(), np.float32)
                if own.name == "F16" and np.abs(values).max() > np.finfo(np.float16).max:
                    raise ValueError(f"{tensor.name} is too large for float16. Use bfloat16.")
                writer.write_tensor_data(gguf.quantize(values, own))
        move_with_companions(Path(folder, path.name), path)


def _type_of(gguf: Any, tensor: _Tensor, kind: Any) -> Any:
    """llama.cpp computes with vectors in float32, and a quantized row is made of whole blocks."""
    if len(tensor.shape) == 1 or tensor.name == "position_embd.weight":
        return gguf.GGMLQuantizationType.F32
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    return gguf.GGMLQuantizationType.F16 if tensor.shape[-1] % block else kind
