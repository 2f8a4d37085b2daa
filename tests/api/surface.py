"""Describes the config keys, the flags and the stored names as JSON, one entry a line.

To pin a release: python -m tests.api.surface > tests/api/released/VERSION.json
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import jax
import numpy as np

import burnjax as bj
from burnjax import data, metrics, models, nn, optim, store, train
from burnjax.cli.parsing import make_parser
from burnjax.data.tabular import encoder, features, targets
from burnjax.run import preprocessing
from burnjax.run.commands import sweep
from burnjax.run.config import fine_tuning, model, optimizer, schema
from burnjax.run.config.data import custom


class StoredPreprocessing(preprocessing.Preprocessing):
    version: int = 1  # In the file only: the migrations take it out.


def show(default):
    if isinstance(default, bj.Config):
        return f"{type(default).__name__}{default.model_dump_json(exclude_defaults=True)}"
    return re.sub(r" at 0x\w+", "", repr(default))


def config_parameters(cls):
    fields = cls.model_fields
    required = [name for name, field in fields.items() if field.is_required()]
    optional = [f"{name}={show(fields[name].default)}" for name in fields if name not in required]
    return [*required, "*", *optional]


def config_keys():
    """The tables of a config file, and the keys of a run's `preprocessing.json`."""
    tables = {
        "config": schema.TopLevel,
        "config train": schema.Train,
        "config sweep": sweep.Sweep,
        "config sweep.vary range": sweep.Range,
        "config model": model.PretrainedOptions,
        "config model.lora": fine_tuning.Lora,
        "config model.quantize": fine_tuning.Quantize,
        "config optimizer.groups": optimizer.Group,
        "config data function": custom.Custom,
        "stored preprocessing": StoredPreprocessing,
        "stored preprocessing.table": encoder.Encoder,
        "stored preprocessing.table.numeric": features.Numeric,
        "stored preprocessing.table.date": features.Date,
        "stored preprocessing.table.categorical": features.Categorical,
        "stored preprocessing.table.target classes": targets.Classes,
        "stored preprocessing.table.target quantity": targets.RegressionTarget,
        "stored preprocessing.table.target labels": targets.Labels,
        "stored preprocessing.table.target quantities": targets.RegressionTargets,
    }
    for table, kinds in schema.KINDS.items():
        tables |= {f"config {table} {kind}": cls for kind, cls in kinds.items()}
    for name, cls in tables.items():
        yield name, ["*", *(each for each in config_parameters(cls) if each != "*")]
    yield "config kinds", ["*", *(f"{x}={kind}" for x, kind in schema.DEFAULT_KINDS.items())]


def flags():
    parser = make_parser()
    (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    for name, command in {"": parser, **commands.choices}.items():
        actions, title = command._actions, f"command {name}".strip()
        places = [f"{x.metavar}{x.nargs or ''}" for x in actions if not x.option_strings]
        options = {flag: x for x in actions for flag in x.option_strings}
        yield title, [*places, "*", *(f"{flag}={x.default!r}" for flag, x in options.items())]
        for flag, action in options.items():
            if action.choices:
                yield f"{title} {flag} choices", sorted(action.choices)


def key_paths():
    """Records and checkpoints name arrays by these, and optimizer states follow their order."""
    configs = [
        models.MlpConfig((2,), 2, hidden=(2,)),
        models.ConvNetConfig((1, 8, 8), 2, channels=(2,)),
        models.ResNetConfig(),
        models.MobileNetConfig(),
        models.LstmNetConfig((2, 2), 2, bidirectional=True),
        models.TransformerClassifierConfig(2, d_output=2, n_layers=1),
        models.GptConfig(n_layers=1),
        *(
            x(vocab_size=2, n_layers=1)
            for x in (models.BertConfig, models.LlamaConfig, models.T5Config)
        ),
        models.VitConfig(d_output=2, n_layers=1),
        nn.GruConfig(2, 2, True),
        nn.TransformerDecoderConfig(2, 2, 1, 1),
    ]
    for config in configs:
        leaves = jax.tree.leaves_with_path(jax.eval_shape(config.init, jax.random.key(0)))
        yield f"leaves {type(config).__name__}", [jax.tree_util.keystr(x) for x, _ in leaves]


def checkpoint_names():
    """The tensors of a checkpoint that has every optional part, and the keys of its position."""
    names = ["Adam", "AdamW", "Adan", "AdaGrad", "RmsProp", "Muon"]
    configs = [optim.SgdConfig(momentum=0.9), *(getattr(optim, f"{x}Config")() for x in names)]
    optimizer = optim.groups({f"layers.{at}.*": x.init(0.1) for at, x in enumerate(configs)})
    model = nn.Sequential([nn.Linear(bj.Param(np.eye(2))) for _ in configs])
    loader = data.DataLoader(data.ArrayDataset(np.eye(2), np.arange(2)), 2)
    options = {"precision": "float16", "ema_decay": 0.5, "metrics": [metrics.Accuracy()]}
    with tempfile.TemporaryDirectory() as folder:
        learner = train.Learner(
            train.classification, optimizer, directory=folder, progress=False, **options
        )
        learner.fit(model, loader)
        tensors = store.read(Path(folder, "checkpoints/step-0000000001.safetensors"))
    position = json.loads(tensors["position"].tobytes())
    yield "checkpoint tensors", sorted(tensors)
    yield "checkpoint position keys", sorted(position)
    yield "checkpoint settings keys", sorted(position["settings"])


def describe():
    parts = config_keys, flags, key_paths, checkpoint_names
    return {name: entry for part in parts for name, entry in part()}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
