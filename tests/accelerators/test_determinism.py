import subprocess
import sys

import jax
import pytest

from burnjax import train
from tests.train.helpers import ONES, learner, scalar, squared_error

# The embedding's gradient is a scatter, and attention's is cuDNN's: both use atomics on a GPU.
FIT = """
import sys, jax, numpy as np, optax
from burnjax import models, store, train
config = models.GptConfig(vocab_size=50, d_model=128, n_heads=2, n_layers=1, dropout=0)
batches = list(np.random.default_rng(0).integers(0, 50, (3, 8, 257), np.int32))
options = dict(directory=sys.argv[1], epochs=int(sys.argv[2]), precision="bfloat16")
learner = train.Learner(train.language_modelling, optax.adam(1e-3), deterministic=True, **options)
store.save(learner.fit(config.init(jax.random.key(0)), batches, resume=True).model, sys.argv[3])
"""


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="Needs a GPU. See `make gpu-check`.")
def test_a_resume_in_another_process_is_exact_on_a_gpu(tmp_path):
    def fit(*arguments):
        subprocess.run([sys.executable, "-c", FIT, *arguments], cwd=tmp_path, check=True)

    fit("run", "2", "whole.safetensors")
    (tmp_path / "run/checkpoints/step-0000000006.safetensors").unlink()
    fit("run", "2", "resumed.safetensors")
    assert len({path.read_bytes() for path in tmp_path.glob("*.safetensors")}) == 1


def test_a_gpus_steps_get_xlas_options_and_a_resume_may_turn_them_on(monkeypatch, tmp_path):
    learner(squared_error, directory=tmp_path).fit(scalar(), ONES)
    given, jit = [], jax.jit

    def noting(function, **options):
        given.append((function.__name__, options.get("compiler_options")))
        return jit(function, **options)

    monkeypatch.setattr(jax, "jit", noting)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    trainer = learner(squared_error, directory=tmp_path, epochs=2, deterministic=True)
    assert isinstance(trainer.fit(scalar(), ONES, resume=True), train.Result)
    expected = {
        "xla_gpu_exclude_nondeterministic_ops": True,
        "xla_gpu_per_fusion_autotune_cache_dir": str(tmp_path / "autotuning"),
    }
    for step in ("_train", "_accumulate", "_apply", "_evaluate"):
        assert dict(given)[step] == expected
