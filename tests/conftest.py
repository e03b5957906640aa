import sys
from dataclasses import dataclass

import pytest
from helpers import SHARED, serve_directory
from hypothesis import HealthCheck, settings

from srcli.cli.main import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SRCLI_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def srcli(monkeypatch, capfd):
    """Run the command in this process, and assert its exit status."""

    def run(command, *arguments, status=0):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["srcli", *command.split(), *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        result = CommandResult(caught.value.code or 0, *capfd.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real test data is not beside this checkout")
    return SHARED


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve the directory `www` on loopback."""
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(variable, "127.0.0.1")
    (tmp_path / "www").mkdir()
    with serve_directory(tmp_path / "www") as running:
        yield running
