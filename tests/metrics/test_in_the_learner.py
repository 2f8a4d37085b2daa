import numpy as np
import optax
import pytest

import burnjax as bj
from burnjax import data, metrics, nn, train
from tests.helpers import normal
from tests.metrics.helpers import figures

IMAGES = (
    0.5 + normal(11, 3, 8, 8) / 8,
    0.5 + (normal(11, 3, 8, 8) + normal(11, 3, 8, 8, seed=1)) / 8,
)
TOKENS = np.random.default_rng(0).integers(0, 4, (2, 11, 9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "pair"),
    [
        (
            [
                metrics.AucPr(3, multilabel=True),
                metrics.FBeta(3, multilabel=True),
                metrics.ConfusionMatrix(3, multilabel=True),
                metrics.HammingScore(),
            ],
            (normal(11, 3), normal(11, 3, seed=1) > 0),
        ),
        ([metrics.BleuScore(2, 0), metrics.RougeLScore(0), metrics.CharErrorRate(0)], TOKENS),
        ([metrics.Psnr(1), metrics.MsSsim(1, kernel_size=3, betas=[0.5, 0.5])], IMAGES),
        ([metrics.Dice()], [x > 0.5 for x in IMAGES]),
    ],
    ids=["labels", "text", "images", "masks"],
)
def test_padded_batches_on_several_devices_give_the_figures_of_one_batch(chosen, pair):
    def loss(model, batch):
        return train.Output(model(batch[0])[:, 0] ** 2, *batch[1:])

    loader = data.DataLoader(data.ArrayDataset(normal(11, 1), *pair), batch_size=6)
    learner = train.Learner(
        loss, optax.sgd(0.1), metrics=chosen, devices=4, pad_batches=True, progress=False
    )
    entry = learner.fit(nn.Linear(bj.Param([[1.0]])), loader).history[-1]
    for name, expected in figures(chosen, *pair, batch=14).items():
        np.testing.assert_allclose(entry[name], expected, rtol=1e-6, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"devices": 4, "pad_batches": True}])
def test_validation_and_test_areas_are_exact(sklearn, options):
    def loss(model, batch):
        return train.Output(model(batch[0][:, None])[:, 0] ** 2, *batch)

    targets = np.arange(205) % 3 == 0
    logits = np.float32(-6 + 0.001 * (normal(205) + targets))
    loader = data.DataLoader(data.ArrayDataset(logits, targets), batch_size=50)
    chosen = [
        metrics.AucPr(1, multilabel=True),
        metrics.HammingScore(),
        metrics.Auroc(1, multilabel=True),
    ]
    learner = train.Learner(loss, optax.sgd(0.0), metrics=chosen, progress=False, **options)
    result = learner.fit(nn.Linear(bj.Param([[1.0]])), loader, loader)
    tested = learner.evaluate(result.model, loader)
    assert [*tested] == ["loss", "auc_pr", "hamming_score", "auroc"]
    for scores in (result.history[-1], tested):
        area = sklearn.average_precision_score(targets, np.float64(logits))
        assert scores["auc_pr"] == pytest.approx(area, rel=1e-12)
        assert scores["auroc"] == pytest.approx(sklearn.roc_auc_score(targets, logits), rel=1e-12)
