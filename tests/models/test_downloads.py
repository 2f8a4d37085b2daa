"""Models by name: one commit, the Hub's reasons, and the cache without a network."""

import pytest

import burnjax as bj
from burnjax import data, models
from burnjax.models.hub import find_pretrained
from tests.models.hub import NEW, OLD, serving, write_pretrained


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.commits[OLD] = write_pretrained(tmp_path / "old", generation={"eos_token_id": 3})
        yield hub


def test_all_files_come_from_one_commit_though_main_moves(hub, tmp_path):
    hub.commits[NEW] = write_pretrained(tmp_path / "new", "qwen3", generation={"eos_token_id": 4})
    hub.moves_to = NEW
    old, new = (models.from_pretrained("some/model").config for _ in range(2))
    assert (type(old), old.stop_tokens) == (models.LlamaConfig, (3,))
    assert (type(new), new.stop_tokens) == (models.Qwen3Config, (4,))
    assert models.from_pretrained("some/model", revision=OLD).config == old


@pytest.mark.parametrize("load", [models.from_pretrained, data.load_tokenizer])
@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("some/gated", None, "401: Restricted. It is gated"),
        ("some/other", None, "404: No repo. Check the name"),
        ("some/model", "v9", "revision 'v9' failed: the Hub answered 404: No rev. .* no such"),
    ],
)
def test_a_failure_gives_the_hubs_reason(hub, load, name, revision, message):
    with pytest.raises(bj.InputError, match=message):
        load(name, revision=revision)


def test_an_optional_file_whose_download_fails_is_not_taken_for_absent(hub):
    hub.breaks_at = "generation_config.json"
    with pytest.raises(bj.InputError, match="403: The quota is spent"):
        models.from_pretrained("some/model")


@pytest.mark.parametrize("is_known_absent", [True, False])
def test_a_generation_config_that_the_cache_may_lack_is_named_once(
    hub, monkeypatch, tmp_path, capsys, is_known_absent
):
    models.from_pretrained("some/model")
    (path,) = tmp_path.glob("cache/*/snapshots/*/generation_config.json")
    path.unlink()
    if is_known_absent:
        (marks := path.parents[2] / ".no_exist" / OLD).mkdir(parents=True, exist_ok=True)
        (marks / path.name).touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    source = find_pretrained("some/model")
    assert source.config() == source.config()
    assert capsys.readouterr().err.count("has no generation_config.json") == (not is_known_absent)


@pytest.mark.parametrize("is_told", [True, False])
def test_the_cache_serves_where_the_hub_cannot_be_reached(hub, monkeypatch, is_told):
    config = models.from_pretrained("some/model").config
    assert data.load_tokenizer("some/model").encode("good").tolist() == [2, 7]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_told)
    hub.shutdown(), hub.server_close()
    assert models.from_pretrained("some/model").config == config
    assert data.load_tokenizer("some/model").encode("good").tolist() == [2, 7]
    with pytest.raises(bj.InputError, match=r"the cache has no .*config\.json"):
        models.from_pretrained("some/other")
