import pytest
from click.testing import CliRunner
from hypothesis import settings

from moeplan.cli import main

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module")
def without_fronts():
    """A plan's front and advice take most of its time, above all where each point is replayed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moeplan.api.assemble.front", lambda *_: [])
        patch.setattr("moeplan.api.optimize.advice", lambda *_: [])
        yield


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `moeplan ARGS...` in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
