"""A Learner's validation ranks every row's score."""

import jax
import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import data, metrics, nn, train
from tests.helpers import normal
from tests.train.helpers import AtStep, crash, learner

# Logits of -6 with a spread of 0.001, which share a few of a training epoch's bins.
X = normal(203, 2)
Y = (X[:, :1] + normal(203, 1, seed=1) > 0).astype(np.int32)


def logits_of(model, x):
    return model(x) / 1000 - 6


def drifting(model, batch):
    """Each step moves weight from the first feature to the second, which is noise."""
    weight, rows = model.weight.value[:, 0], np.ones(len(batch[0]), np.float32)
    return train.Output((weight[0] - weight[1]) * rows, logits_of(model, batch[0]), batch[1])


def fit(directory, **options):
    chosen = [metrics.Auroc(1, multilabel=True), metrics.AucPr(1, multilabel=True)]
    options |= {"monitor": "auroc", "patience": 2, "epochs": 9, "checkpoint_every": 2}
    trainer = learner(drifting, optax.sgd(0.05), metrics=chosen, directory=directory, **options)
    loader = data.DataLoader(data.ArrayDataset(X, Y), 50)
    return trainer.fit(nn.Linear(bj.Param([[1.0], [0.0]])), loader, loader, resume=True)


@pytest.mark.slow
def test_early_stopping_uses_the_exact_area_also_after_a_resume_within_an_epoch(tmp_path):
    sklearn = pytest.importorskip("sklearn.metrics", reason="Needs scikit-learn.")
    whole = fit(tmp_path / "whole", devices=2)
    with pytest.raises(RuntimeError, match="crash"):
        fit(tmp_path / "resumed", devices=2, callbacks=[AtStep(9, crash)])
    resumed = fit(tmp_path / "resumed", devices=2)
    assert resumed.history == whole.history
    first, *later = (entry for entry in resumed.history if entry["split"] == "valid")
    assert len(later) == 2
    logits = np.asarray(jax.jit(logits_of)(resumed.model, X), np.float64)
    assert first["auroc"] == pytest.approx(sklearn.roc_auc_score(Y, logits), abs=1e-9)
    assert first["auc_pr"] == pytest.approx(sklearn.average_precision_score(Y, logits), abs=1e-9)
