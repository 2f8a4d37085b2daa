import pytest

from burnjax.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a scratch folder, check its status, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        returned = main([word for each in arguments for word in _words(each)])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


def _words(argument):
    return argument.split() if isinstance(argument, str) else argument
