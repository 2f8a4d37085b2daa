"""Whisper, beam search and the losses of dict batches, against transformers."""

import json
import shutil
import subprocess

import jax
import numpy as np
import pytest

from burnjax import data, models, train
from burnjax.testing.assertions import compiled
from tests.helpers import normal
from tests.models import whisper
from tests.models.test_transformers_parity import assert_near, random_model
from tests.models.tiny import MASK_PAD, TOKENS

torch = pytest.importorskip("torch", reason="Needs PyTorch. Install burnjax[torch].")
transformers = pytest.importorskip("transformers", reason="Needs transformers.")
pytestmark = pytest.mark.slow

FEATURES = 2 * normal(3, 8, 100)
LABELS = np.array([[3, 4, 5, 7], [2, 7, -100, -100], [5, -100, 6, 7]])


def random_whisper(folder, seed, **generation):
    rng = np.random.default_rng(seed)
    options = {
        f"{stack}_{name}": int(rng.choice(sizes))
        for stack in ("encoder", "decoder")
        for name, sizes in (("layers", [1, 2]), ("attention_heads", [2, 4]), ("ffn_dim", [12, 24]))
    }
    config = transformers.WhisperConfig(
        **{"vocab_size": whisper.VOCAB_SIZE, "num_mel_bins": 8, "d_model": 16, **options},
        max_source_positions=50,
        max_target_positions=16,
        **{
            k: x
            for k, x in whisper.GENERATION.items()
            if k.endswith("token_id") and "time" not in k
        },
        activation_function=["gelu", "relu", "gelu_new"][seed % 3],
        tie_word_embeddings=seed % 2 == 0,
        scale_embedding=seed % 3 == 1,
        apply_spec_augment=seed == 2,
    )
    torch.manual_seed(seed)
    model = transformers.WhisperForConditionalGeneration(config)
    for name, tensor in model.state_dict().items():
        tensor.uniform_(0.5, 1.5) if "norm.weight" in name else tensor.normal_(0, 0.4)
    model.save_pretrained(folder)
    whisper.write_processor(folder, **generation)
    return type(model).from_pretrained(folder), models.from_pretrained(folder)


def mean_of(output):
    return (output.loss * output.weight).sum() / output.weight.sum()


def their_loss(model, batch):
    return model(**{name: torch.tensor(x) for name, x in batch.items()}).loss


@pytest.mark.parametrize("seed", range(3))
def test_a_random_whisper_matches_and_goes_back(seed, tmp_path):
    theirs, ours = random_whisper(tmp_path / "theirs", seed)
    expected = theirs(torch.tensor(FEATURES), decoder_input_ids=torch.tensor(TOKENS)).logits
    batch = {"input_features": FEATURES, "labels": LABELS}
    (loss := their_loss(theirs, batch)).backward()

    @compiled
    def everything(model):
        step = jax.value_and_grad(lambda x: mean_of(train.seq2seq(model.with_params(x), batch)))
        value, gradients = step(model.params())
        return model(FEATURES, TOKENS), value, gradients

    logits, value, gradients = everything(ours)
    assert_near(logits, expected.detach().numpy())
    np.testing.assert_allclose(value, loss.item(), rtol=1e-5)

    models.save_pretrained(ours, tmp_path / "ours")
    back, report = type(theirs).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(their_loss(back, batch), loss)
    assert back.generation_config.to_dict() == theirs.generation_config.to_dict()

    # The gradients go to transformers as weights, which lines up their names and layouts.
    models.save_pretrained(ours.with_params(gradients), tmp_path / "gradients")
    found = type(theirs).from_pretrained(tmp_path / "gradients").state_dict()
    for name, x in theirs.named_parameters():
        if name != "model.encoder.embed_positions.weight":
            assert_near(found[name].numpy(), x.grad.numpy(), name, floor=1e-2)
    assert "encoder.position.weight" not in gradients


def until(rows, stops):
    """Cut each row before its first stop token."""
    return [row[: np.isin([*row, stops[0]], stops).argmax()] for row in rows.tolist()]


@pytest.mark.parametrize(
    ("seed", "generation", "options"),
    [
        (0, {}, {}),
        (1, {"repetition_penalty": 2.0}, {"language": "german", "task": "translate"}),
        (2, {"forced_decoder_ids": None, "num_beams": 3}, {}),
        (3, {"forced_decoder_ids": [[1, 10], [2, 12], [3, 13]], "lang_to_id": None}, {}),
        (4, {"language": "en"}, {"return_timestamps": True, "num_beams": 2, "length_penalty": 0.5}),
    ],
)
def test_a_random_whisper_writes_the_same_tokens(seed, generation, options, tmp_path):
    theirs, ours = random_whisper(tmp_path, seed, **generation)
    once = {"force_unique_generate_call": True, "return_dict_in_generate": True}
    expected = theirs.generate(torch.tensor(FEATURES), max_new_tokens=11, **once, **options)
    prompt = 1 + len(ours.config._generating(**options if seed == 1 else {}).generation._prompt())
    prompt -= "return_timestamps" in options
    found = ours.generate(FEATURES, 11, **options)
    assert found.shape == (3, 11)
    assert until(found, [whisper.END]) == until(expected.sequences[:, prompt:], [whisper.END])


@pytest.mark.parametrize("seed", [0, 1])
def test_long_audio_is_read_in_the_same_windows(seed, tmp_path):
    theirs, ours = random_whisper(tmp_path, seed)
    audio = [
        normal(length, seed=length) * np.sin(np.arange(length) / 900) for length in (61_000, 17_000)
    ]
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(tmp_path)
    for samples, found in zip(audio, models.transcribe(ours, audio), strict=True):
        options = {"truncation": False, "padding": "longest", "return_tensors": "pt"}
        features = extractor(samples, sampling_rate=whisper.RATE, **options).input_features
        tokens = theirs.generate(features, return_timestamps=True)[0].tolist()
        assert found.text.split() == [whisper.WORDS[x] for x in tokens if x < len(whisper.WORDS)]
        assert len(found.segments) > 1


@pytest.mark.parametrize(
    ("family", "seed", "options"),
    [
        ("T5", 0, {"num_beams": 3}),
        ("T5", 1, {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True}),
        ("T5", 2, {"num_beams": 2, "early_stopping": "never", "repetition_penalty": 1.5}),
        ("Qwen3", 4, {"num_beams": 3, "length_penalty": -0.5, "repetition_penalty": 1.5}),
    ],
)
def test_beam_search_from_the_generation_config_finds_the_same_text(
    family, seed, options, tmp_path
):
    random_model(family, seed).save_pretrained(tmp_path)
    tokens = np.random.default_rng(seed).integers(2, 13, (12, 6))
    mask_pad = np.arange(6) < np.arange(12)[:, None] % 3
    tokens, lengths = np.where(mask_pad, tokens[:, -1:], tokens), set()
    for stops in ([3], [5, 8], [6], [4, 12]):
        fields = {"eos_token_id": stops, "pad_token_id": 1, "decoder_start_token_id": 0, **options}
        (tmp_path / "generation_config.json").write_text(json.dumps(fields))
        cls = getattr(transformers, f"AutoModelFor{'Seq2SeqLM' if family == 'T5' else 'CausalLM'}")
        inputs = {"inputs": torch.tensor(tokens), "attention_mask": torch.tensor(~mask_pad).long()}
        expected = cls.from_pretrained(tmp_path).generate(
            **inputs, max_new_tokens=10, use_cache=False
        )
        ours = models.from_pretrained(tmp_path)
        same_program = ours.replace(config=ours.config.replace(stop_tokens=()))
        found = same_program.generate(tokens, 10, mask_pad=mask_pad, stop_tokens=stops)
        rows = until(expected[:, 1 if family == "T5" else 6 :], stops)
        assert until(found[:, -10:], stops) == rows
        lengths |= set(map(len, rows))
    assert len(lengths) > 1


@pytest.mark.parametrize(
    ("family", "seed"),
    [("Bert", 0), ("Bert", 2), ("Bert", 3), ("DistilBert", 3), ("Qwen3", 6), ("ViT", 0), ("T5", 0)],
)
def test_the_loss_of_a_dict_is_that_of_transformers(family, seed, tmp_path):
    (theirs := random_model(family, seed)).save_pretrained(tmp_path)
    mask_pad = np.sort(MASK_PAD)
    batch = {"input_ids": np.where(mask_pad, 1, TOKENS), "attention_mask": 1 - mask_pad}
    batch |= {"token_type_ids": TOKENS % 2} if "Bert" in family else {}
    batch["labels"] = np.where(mask_pad | (TOKENS == 5), -100, TOKENS % 3).astype(int)
    if "Sequence" in type(theirs).__name__:
        batch["labels"] = np.array([2, -100, 1])
    if family == "ViT":
        batch = {"pixel_values": normal(3, 3, 12, 12), "labels": np.array([2, 0, 1])}
    loss = train.seq2seq if family == "T5" else train.classification
    batch["labels"] = LABELS if family == "T5" else batch["labels"]
    encoding = transformers.BatchEncoding(batch)
    found = compiled(lambda model: mean_of(loss(model, encoding)))(models.from_pretrained(tmp_path))
    np.testing.assert_allclose(found, their_loss(theirs, batch).item(), rtol=1e-5)


@pytest.mark.downloads
def test_whisper_tiny_writes_the_text_of_transformers(tmp_path):
    if not shutil.which("espeak-ng"):
        pytest.skip("Needs espeak-ng, to speak.")
    name, said = "openai/whisper-tiny", "The train left the station early in the morning. "
    ours, processor = models.from_pretrained(name), transformers.AutoProcessor.from_pretrained(name)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    counting = " ".join(f"On day {x} we walked for {x + 2} hours." for x in range(1, 14))
    for text, beams in ((said, 1), (said, 3), (said + counting, 1)):
        subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "a.wav", text], check=True)
        samples = data.load_audio(tmp_path / "a.wav")
        is_long = len(samples) > 30 * 16_000
        assert is_long == (text != said)
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = processor(
            samples, sampling_rate=16_000, return_tensors="pt", **whole
        ).input_features
        tokens = theirs.generate(features, num_beams=beams, return_timestamps=is_long)
        found = models.transcribe(ours, tmp_path / "a.wav", num_beams=beams)
        assert found.text == processor.decode(tokens[0], skip_special_tokens=True).strip()
        assert (found.language, found.text[:26].lower()) == ("en", said[:26].lower())
    features, tokens = features[..., :3000], tokens[:, :20]
    expected = theirs(features, decoder_input_ids=tokens).logits.detach().numpy()
    np.testing.assert_allclose(ours(features.numpy(), tokens.numpy()), expected, rtol=0, atol=1e-3)
