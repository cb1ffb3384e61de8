import shlex

import pytest

from purejaxrl import cli


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path):
    """Returns a function that runs a command line in `tmp_path` and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run(command_line, expected_status=0):
        assert cli.main(shlex.split(command_line)) == expected_status
        return capsys.readouterr()

    return run


@pytest.fixture
def get_error(run_command):
    """Returns a function that runs an invalid command line and returns its one line of error."""

    def get(command_line):
        (error,) = run_command(command_line, expected_status=2).err.splitlines()
        return error

    return get
