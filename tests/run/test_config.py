from pathlib import Path

import pytest

import burnjax as bj
from burnjax.run.config.loader import read_tables
from burnjax.run.config.run_config import RunConfig

CONFIGS = Path(__file__).parents[2] / "configs"
MINIMAL = '[data]\nkind = "digits"\n[model]\nkind = "mlp"\n'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "configs").mkdir()
    return tmp_path / "configs" / "run.toml"


@pytest.mark.parametrize("shipped", sorted(CONFIGS.iterdir()), ids=lambda path: path.name)
def test_shipped_configs_are_valid(shipped):
    assert RunConfig.from_tables(read_tables(shipped), "").kinds["data"] in shipped.read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_is_read_as_editors_save_it(path, encoding, newline):
    path.write_text(MINIMAL, encoding, newline=newline)
    assert read_tables(path) == {"data": {"kind": "digits"}, "model": {"kind": "mlp"}}


def test_paths_are_relative_to_the_file_or_to_the_shell(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path.write_text('[data]\npath = "images"')
    assert read_tables(Path("configs/run.toml"))["data"]["path"] == str(path.parent / "images")
    assert read_tables(path, ["data.path=2024"])["data"]["path"] == str(tmp_path / "2024")


def test_overrides_are_toml_values_or_else_strings(path):
    path.write_text("")
    tables = read_tables(path, ["seed=3", "a.b=[1, 2]", "a.c=1e-3", "a.d=x=y", 'a.e="4"'])
    assert tables == {"seed": 3, "a": {"b": [1, 2], "c": 1e-3, "d": "x=y", "e": "4"}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "train.epoch is not a known key. Did you mean 'epochs'"),
        ("trian.epochs=3", "trian is not a known key. Did you mean 'train'"),
        ("train.lr=0.1", "Did you mean 'optimizer.lr'"),
        ("epochs=3", "Did you mean 'train.epochs'"),
        ("train.seed=3", "at the top of the file"),
        ("model.channels=[8]", "needs model.kind to be convnet"),
        ("model.hiden=[8]", "Did you mean 'hidden'"),
        ("model.kind=convent", "Did you mean 'convnet'"),
        ("model.kind=[1]", "Choose from mlp, convnet"),
        ("data.kind=idx", "data.path is required"),
        ("backend=xal", "Did you mean 'xla'"),
        ("train.epochs=four", "train.epochs is 'four', but it should be an integer"),
        ("train.epochs=2.5", "should be an integer"),
        ("train.epochs=true", "should be an integer"),
        ("train.batch_size=0", "greater than 0"),
        ("optimizer.lr=nan", "finite"),
        ("model.hidden=8", "should be a list"),
        ("model.hidden=[8, 0]", r"model.hidden\[1\] is 0"),
        ("schedule.min_lr=1", "optimizer.lr is only"),
        ("optimizer.kind=adamx", "Did you mean 'adam"),
        ("optimizer.nesterov=true", "optimizer.nesterov is not a known key"),
        (
            "optimizer.grad_clipping=1",
            "or a table with a kind. Choose from value, norm, global_norm",
        ),
        ("optimizer.groups=[{lr=1}]", r"optimizer.groups\[0\].pattern is required"),
        ("schedule.kind=step", "schedule.step_size is required"),
        ("seed=-1", "seed is -1"),
        ("train=3", "should be a table"),
        ("data.kind.x=3", "not a table"),
        ("train.epochs", "expected KEY=VALUE"),
    ],
)
def test_a_fault_is_named_with_its_fix(path, override, message):
    path.write_text(MINIMAL)
    with pytest.raises(bj.InputError, match=message):
        RunConfig.from_tables(read_tables(path, [override]), "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "(?s)data.kind is required.*model.kind is required"),
        (b"[data]\nkind = digits", "not valid TOML.*line 2"),
        (b"\n# caf\xe9", "line 2 is not UTF-8 text"),
        (b"a = " + b"[" * 5000, "nests too deeply"),
        (b"a." * 100_000 + b"b = 1", "limit is 32 levels"),
        (b"a." * 32 + b"b = 1", "limit is 32 levels"),
        (b'[data]\npath = "C:\\temp"', "single quotes"),
    ],
    ids=range(7),
)
def test_an_unreadable_config_is_explained(path, content, message):
    path.write_bytes(content)
    with pytest.raises(bj.InputError, match=message):
        RunConfig.from_tables(read_tables(path), "")
