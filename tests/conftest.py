import pytest
from click.testing import CliRunner
from hypothesis import settings

from moeplan.cli import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `moeplan ARGS...` in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
