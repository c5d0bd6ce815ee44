import pytest

from engine_check.engines import Engines
from engine_check.exports import Checker


@pytest.fixture(scope="session")
def checker(tmp_path_factory):
    with Engines() as engines:
        yield Checker(engines, tmp_path_factory.mktemp("exports"))
