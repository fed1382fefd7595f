"""The fixtures that run the `resolvent` command in the test's process."""

import json
import sys
from pathlib import Path

import pytest

from resolvent.cli.app import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in `tmp_path` and returns (exit status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line):
        arguments = command_line.split() if isinstance(command_line, str) else command_line
        monkeypatch.setattr(sys, "argv", ["resolvent", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_fit(run_command):
    def run_fit(content, name="data.csv", options="--target response"):
        if content is not None:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        status, stdout, stderr = run_command(f"fit {name} {options} --json")
        return json.loads(stdout) if status == 0 else (status, stderr)

    return run_fit
