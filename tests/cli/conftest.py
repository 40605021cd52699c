import shlex

import pytest

from hybridsde.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, checks its exit code, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        found = main(shlex.split(line))
        printed = "".join(capsys.readouterr())
        assert found == code, printed
        return printed

    return run
