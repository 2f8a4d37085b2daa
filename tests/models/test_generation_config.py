"""What `generate` takes from a pretrained model's generation config."""

import sys

import numpy as np
import pytest

import burnjax as bj
from burnjax import models
from burnjax._utils.hub_library import import_transformers
from burnjax.models.generation_config import UNSUPPORTED_FIELDS
from burnjax.models.sampling import Sampler
from burnjax.testing.assertions import compiled
from tests.models.hub import write_pretrained
from tests.models.tiny import TOKENS, tiny

SAMPLING = {"temperature": 3.0, "top_k": 6, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.5}


def loaded(folder, name="llama", **files):
    return models.from_pretrained(write_pretrained(folder, name, **files))


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "t5"])
def test_the_stop_tokens_of_both_files_are_read_and_saved(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "transformers", None)
    generation = {"eos_token_id": [2, 3], "do_sample": True, **SAMPLING}
    model = loaded(tmp_path / "a", name, config={"eos_token_id": 2}, generation=generation)
    assert model.config.stop_tokens == (2, 3)
    models.save_pretrained(model, tmp_path / "b")
    again = models.from_pretrained(tmp_path / "b").config
    assert (again.stop_tokens, again.generation) == ((2, 3), model.config.generation)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_by_default_it_is_greedy_and_ends_at_a_stop_token(tmp_path, name):
    options = {"temperature": 0, "repetition_penalty": 1.5, "stop_tokens": ()}
    free = np.asarray(tiny(name).generate(TOKENS, 9, **options))[:, -9:]
    stop = int(free[0, 0])
    assert (free[0] != stop).any()
    generation = {"eos_token_id": [stop, 50256], "repetition_penalty": 1.5, "temperature": 9}
    model = loaded(tmp_path, name, config={"eos_token_id": None}, generation=generation)
    expected = np.where(np.cumsum(free == stop, 1), stop, free)
    np.testing.assert_array_equal(model.generate(TOKENS, 9)[:, -9:], expected)
    np.testing.assert_array_equal(model.generate(TOKENS, 9, stop_tokens=())[:, -9:], free)


def test_sampling_follows_the_config_unless_the_call_says_otherwise(tmp_path, key):
    model = loaded(tmp_path, generation={"do_sample": True, **SAMPLING})
    for given in ({}, {"temperature": 9.0, "top_p": 0.5}):
        np.testing.assert_array_equal(
            model.generate(TOKENS, 20, key=key, **given),
            tiny("llama").generate(TOKENS, 20, key=key, **SAMPLING | given),
        )
    with pytest.raises((TypeError, ValueError), match="got the key None"):
        model.generate(TOKENS, 1)


@pytest.mark.parametrize(
    ("config", "given", "samples", "top_k"),
    [
        (None, {}, True, None),
        ({}, {}, False, None),
        ({}, {"top_p": 0.5}, True, None),
        ({"top_k": 4}, {"temperature": 2.0}, True, 4),
        ({"do_sample": True}, {}, True, 50),
        ({"do_sample": True, "top_k": 0}, {}, True, None),
        ({"do_sample": True}, {"temperature": 0}, False, None),
        ({"unsupported": ["typical_p"]}, {}, False, None),
        ({"unsupported": ["penalty_alpha"]}, {"temperature": 0}, False, None),
    ],
)
def test_when_it_samples(key, config, given, samples, top_k):
    defaults = None if config is None else models.GenerationConfig(**config)
    sampler = Sampler.checked(key, **given, defaults=defaults)
    assert (sampler.key is not None, sampler.top_k) == (samples, top_k)


def test_min_p_keeps_the_tokens_near_the_likeliest(key):
    logits = np.log(np.tile(np.float32([1, 4, 2, 3]), (20000, 1)))
    tokens = compiled(Sampler.draw)(Sampler.checked(key, min_p=0.6), logits, 0)
    np.testing.assert_allclose(np.bincount(tokens) / len(tokens), [0, 4 / 7, 0, 3 / 7], rtol=0.05)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("llama", "penalty_alpha", 0.5),
        ("llama", "suppress_tokens", [5]),
        ("t5", "decoder_start_token_id", 5),
    ],
)
def test_a_field_that_generate_lacks_is_refused_by_name(tmp_path, name, field, value):
    model = loaded(tmp_path, name, generation={field: value, "min_length": 0, "bad_words_ids": []})
    with pytest.raises(ValueError, match=f"sets {field}, which"):
        model.stream(TOKENS, 1)
    model.stream(TOKENS, 1, generation_config=models.GenerationConfig())


def test_an_older_model_has_the_fields_in_its_config_json(tmp_path):
    model = loaded(tmp_path, config={"do_sample": True, "top_k": 3, "max_length": 20})
    assert model.config.generation == models.GenerationConfig(do_sample=True, top_k=3)


@pytest.mark.parametrize("fields", [{"top_p": 2}, {"eos_token_id": "</s>"}, {"do_sample": "no"}])
def test_a_bad_field_is_named(tmp_path, fields):
    with pytest.raises(bj.InputError, match=rf"(?s)generation_config\.json.*{next(iter(fields))}"):
        loaded(tmp_path, generation=fields)


def test_each_of_transformers_fields_is_applied_or_refused_or_leaves_the_text_alone():
    harmless = """bos_token_id pad_token_id transformers_version _from_model_config _commit_hash
        early_stopping length_penalty num_beam_groups diversity_penalty low_memory
        use_cache cache_implementation cache_config max_cache_len prefill_chunk_size
        compile_config disable_compile continuous_batching_config renormalize_logits
        remove_invalid_values output_attentions output_hidden_states output_scores output_logits
        return_dict_in_generate use_mtp is_assistant num_assistant_tokens speculation_type
        num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
        max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
        assistant_ensemble_weight"""
    ours = {*models.GenerationConfig.model_fields, "eos_token_id", "decoder_start_token_id"}
    theirs = import_transformers("The test").GenerationConfig().to_dict().keys()
    assert not theirs - {*ours, *UNSUPPORTED_FIELDS, *harmless.split()}


@pytest.mark.downloads
def test_t5_small_translates_one_sentence_and_stops():
    tokenizer = bj.data.load_tokenizer("google-t5/t5-small")
    prompt = tokenizer.encode("translate English to German: Good morning.")
    tokens = np.concatenate(list(models.from_pretrained("google-t5/t5-small").stream([prompt], 40)))
    assert tokenizer.decode(tokens) == "Guten Morgen.</s>"
