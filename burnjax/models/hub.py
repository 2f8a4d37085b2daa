"""Pretrained ResNets and GPT-2s, from the Hugging Face Hub or from a folder laid out like it."""

import json
import re
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jax

from burnjax import store
from burnjax._utils.files import parse_errors
from burnjax.core import InputError
from burnjax.core.records import Record
from burnjax.models.families.gpt2 import Gpt, GptConfig
from burnjax.models.families.resnet import ResNet, ResNetConfig
from burnjax.nn import DropoutConfig

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")

_FROM_TIMM = [
    (r"^conv1\.", "stem.conv."),
    (r"^bn1\.", "stem.norm."),
    (r"^layer(\d)\.", lambda match: f"stages.{int(match[1]) - 1}."),
    (r"\.conv(\d)\.", lambda match: f".layers.{int(match[1]) - 1}.conv."),
    (r"\.bn(\d)\.", lambda match: f".layers.{int(match[1]) - 1}.norm."),
    (r"\.downsample\.0\.", ".shortcut.conv."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
    (r"^fc\.", "head."),
]
_FROM_GPT2 = [
    (r"^transformer\.", ""),
    (r"^wte\.", "embedding.token."),
    (r"^wpe\.", "embedding.position."),
    (r"^lm_head\.", "head."),
    (r"^h\.", "encoder.layers."),
    (r"^ln_f\.", "norm."),
    (r"\.ln_1\.", ".norm_2."),
    (r"\.ln_2\.", ".norm_1."),
    (r"\.attn\.c_proj\.", ".mha.out_proj."),
    (r"\.attn\.c_attn\.", ".mha.in_proj_"),
    (r"\.mlp\.c_fc\.", ".pwff.linear_inner."),
    (r"\.mlp\.c_proj\.", ".pwff.linear_outer."),
]
_GPT2_CONV1D_WEIGHTS = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
_GPT2_MASKS = (".attn.bias", ".attn.masked_bias")  # Older files hold the causal mask.
# The fields that change what a model computes, each with the one value that ours has.
_GPT2_OPTIONS = {
    "activation_function": "gelu_new",
    "add_cross_attention": False,
    "is_causal": True,
    "layer_norm_epsilon": 1e-5,
    "pruned_heads": {},
    "quantization_config": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_TIMM_OPTIONS = {
    "act_layer": "relu",
    "drop_block_rate": 0,
    "drop_path_rate": 0,
    "drop_rate": 0,
    "global_pool": "avg",
    "output_stride": 32,
}
# transformers also takes these names for GPT-2's sizes, and they win.
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_GPT2_DROPOUT = 0.1
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Pretrained(NamedTuple):
    config: ResNetConfig | GptConfig
    weights: Path
    find: Callable[[str], Path]  # Another file of the model's, by name.
    fields: dict[str, Any]  # Its config.json.

    def load(self) -> ResNet | Gpt:
        shapes: Any = jax.eval_shape(self.config.init, jax.random.key(0))  # Nothing is drawn.
        if isinstance(shapes, ResNet):
            return store.load(shapes, self.weights, layout="pytorch", rename=_FROM_TIMM)
        try:
            tensors = _gpt2_tensors(self.weights)
            model: Gpt = store.load(shapes, tensors, layout="pytorch", rename=_FROM_GPT2)
        except InputError as error:
            raise InputError(f"{self.weights}: {error}") from None
        embedding, attention = (
            DropoutConfig(self.fields.get(name, _GPT2_DROPOUT)).init()
            for name in ("embd_pdrop", "attn_pdrop")
        )
        layers = [x.replace(mha=x.mha.replace(dropout=attention)) for x in model.encoder.layers]
        return model.replace(
            embedding=model.embedding.replace(dropout=embedding),
            encoder=model.encoder.replace(layers=layers),
        )

    def pixel_mean_and_std(self) -> tuple[Sequence[float], Sequence[float]]:
        """What a ResNet's images were normalized by, for each channel, with pixels from 0 to 1."""
        given = self.fields.get("pretrained_cfg", {})
        return given.get("mean", _IMAGENET_MEAN), given.get("std", _IMAGENET_STD)


def from_pretrained(
    name_or_folder: str | PathLike[str], *, revision: str | None = None
) -> ResNet | Gpt:
    """Return a timm ResNet or a GPT-2, such as `"distilbert/distilgpt2"`, in inference mode.

    A name is downloaded into Hugging Face's cache, and needs the extra `burnjax[hub]`. A folder
    holds `config.json` and the weights.
    """
    return find_pretrained(name_or_folder, revision).load().valid()


def find_pretrained(name_or_folder: str | PathLike[str], revision: str | None = None) -> Pretrained:
    source = _Folder(Path(name_or_folder))
    if not source.folder.is_dir():
        source = _Hub(str(name_or_folder), revision)
    path = source.first_of("config.json")
    with parse_errors(path, "the config of a model"):
        config = _config(name_or_folder, fields := json.loads(path.read_bytes()))
    weights = source.first_of(*_WEIGHT_FILES)
    if weights.suffix == ".json":
        with parse_errors(weights, "an index of safetensors shards"):
            for shard in set(json.loads(weights.read_bytes())["weight_map"].values()):
                source.first_of(shard)
    return Pretrained(config, weights, source.first_of, fields)


class _Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _fetch(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_file() else None

    def first_of(self, *names: str) -> Path:
        failure = None
        for name in names:
            try:
                if path := self._fetch(name):
                    return path
            except InputError as error:  # Offline, a file that the model lacks fails too.
                failure = failure or error
        raise failure or InputError(
            f"{self.folder} has no {' or '.join(names)}, which a pretrained model needs."
        )


class _Hub(_Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(Path(name))
        self._name, self._revision = name, revision
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
            raise InputError(f"{name!r} is no folder, and no name like 'timm/resnet18.a1_in1k'.")

    def _fetch(self, name: str) -> Path | None:
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise InputError(
                f"{self._name!r} is no folder. To download it, run `pip install 'burnjax[hub]'`."
            ) from None
        try:
            return Path(hf_hub_download(self._name, name, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self._name!r} is no folder, and its download failed: {reason}"
            ) from None


def _check_options(source: object, given: dict[str, Any], model: str, ours: dict[str, Any]) -> None:
    for name, value in given.items():
        if name not in ours or value != ours[name]:
            has = f"only {ours[name]!r}" if name in ours else "no such option"
            raise InputError(
                f"{source} has {name}={value!r}, but {model} has {has}. Build that model from "
                "layers, and use store.load."
            )


def _config(source: object, given: dict[str, Any]) -> ResNetConfig | GptConfig:
    if given.get("model_type") == "gpt2":
        options = {name: given[name] for name in _GPT2_OPTIONS if name in given}
        _check_options(source, options, "Gpt", _GPT2_OPTIONS)
        given = given | {name: given[x] for x, name in _GPT2_ALIASES.items() if x in given}
        return GptConfig(
            vocab_size=given["vocab_size"],
            max_length=given["n_positions"],
            d_model=given["n_embd"],
            d_ff=given.get("n_inner"),
            n_heads=given["n_head"],
            n_layers=given["n_layer"],
            dropout=given.get("resid_pdrop", _GPT2_DROPOUT),
        )
    if (architecture := given.get("architecture")) in ("resnet18", "resnet34", "resnet50"):
        shape = given.get("pretrained_cfg", {}).get("input_size", (3, 224, 224))
        options = {"global_pool": given.get("global_pool", "avg"), **given.get("model_args", {})}
        sizes = {"in_chans": shape[0], "num_classes": given["num_classes"]}
        _check_options(source, options, "ResNet", _TIMM_OPTIONS | sizes)
        options = {"depth": int(architecture[-2:]), "stem": "imagenet", "input_shape": shape}
        return ResNetConfig.from_dict({**options, "d_output": given["num_classes"]})
    raise InputError(
        f"{source} is a {given.get('model_type') or architecture!r} model, but expected a GPT-2, "
        "or timm's resnet18, resnet34 or resnet50. Build others from layers, and use store.load."
    )


def _gpt2_tensors(path: Path) -> Record:
    """Transpose GPT-2's `Conv1D` weights into those of Linears, which gives PyTorch's layout."""
    return {
        name: tensor.T if name.endswith(_GPT2_CONV1D_WEIGHTS) else tensor
        for name, tensor in store.read(path).items()
        if not name.endswith(_GPT2_MASKS)
    }
