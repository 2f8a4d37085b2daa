import jax
import numpy as np
import pytest

from burnjax import nn, train
from burnjax.train import throughput
from tests.train.decoders import CONFIGS, batches, decoder
from tests.train.helpers import AtStep, learner

ATTENTION, MLP, HEAD = 2 * 16 * 16 + 2 * 16 * 8, 3 * 16 * 24, 16 * 40


def counted(init, batch):
    return throughput.TokenCounter(jax.eval_shape(init, jax.random.key(0))).of(batch, 4)


def test_flops_follow_the_active_and_the_trained_weights():
    rows, scores = np.zeros((2, 11), np.int32), 2 * 12 * 16 * 10
    dense = 2 * (ATTENTION + MLP) + HEAD
    assert counted(CONFIGS["llama"].init, rows) == (40, 40 * (6 * dense + scores))
    assert counted(CONFIGS["mixtral"].init, rows)[1] == 40 * (6 * (dense + 2 * MLP) + scores)
    assert counted(CONFIGS["mistral"].init, rows)[1] == 40 * (6 * dense + scores * 0.4)
    adapted = counted(lambda key: nn.apply_lora(CONFIGS["llama"].init(key), 2, key=key), rows)
    assert adapted[1] == 40 * (4 * dense + scores)


def test_only_a_language_models_real_tokens_count():
    batch = {"input_ids": np.zeros((2, 4), np.int32), "attention_mask": np.tri(2, 4)}
    assert counted(CONFIGS["llama"].init, batch)[0] == 6
    assert counted(CONFIGS["llama"].init, {"chosen": batch, "rejected": batch})[0] == 12
    classifier = CONFIGS["llama"].replace(head="sequence_classification", d_output=2)
    assert counted(classifier.init, batch) == (0, 0)


@pytest.mark.slow
def test_the_log_has_tokens_a_second_and_mfu_where_the_peak_is_known(monkeypatch, caplog):
    def look(progress):
        assert progress.tokens_per_second == pytest.approx(11 * progress.rows_per_second)
        assert progress.mfu is None
        monkeypatch.setitem(throughput._PEAK_TERAFLOPS, "cpu", 1e-3)
        flops = 6 * (2 * (ATTENTION + MLP) + HEAD) + 2 * 12 * 16 * 11
        assert progress.mfu == pytest.approx(progress.tokens_per_second * flops / 1e9)

    trainer = learner(train.language_modelling, progress=True, callbacks=[AtStep(3, look)])
    trainer.fit(decoder("llama"), batches())
    assert " tokens/s  MFU " in caplog.text
